"""Lets ranks that mpirun started meet. Importing this initialises MPI, and not torch."""

import sys
from typing import Any

from mpi4py import MPI, run


def allgather(payload: bytes) -> list[bytes]:
    return MPI.COMM_WORLD.allgather(payload)


def duplicate() -> MPI.Intracomm:
    """A communicator for an engine's thread. All ranks must call this together."""
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise ValueError("this MPI cannot be called from a thread; set SHOAL_ENGINE=gloo")
    return MPI.COMM_WORLD.Dup()


def _abort_after(*uncaught: Any) -> None:
    """Otherwise a failed rank would wait in MPI_Finalize, for ranks that may never get there."""
    _show_exception(*uncaught)
    run.set_abort_status(1)


_show_exception, sys.excepthook = sys.excepthook, _abort_after
