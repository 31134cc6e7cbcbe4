"""Lets ranks that mpirun started meet. Importing this initialises MPI, and not torch."""

from mpi4py import MPI


def allgather(payload: bytes) -> list[bytes]:
    return MPI.COMM_WORLD.allgather(payload)


def duplicate() -> MPI.Intracomm:
    """A communicator for an engine's thread. All ranks must call this together."""
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise ValueError("this MPI cannot be called from a thread; set SHOAL_ENGINE=gloo")
    return MPI.COMM_WORLD.Dup()
