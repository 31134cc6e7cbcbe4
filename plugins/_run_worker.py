"""One rank of `shoal.run`: fetches the function, calls it, and sends the result back."""

import io
import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from shoal._collectives import session
from shoal.launcher.jobs import run_folder
from shoal.runtime.protocol.stdio import Fetch, Return
from shoal.runtime.transport.link import DaemonLink


def call(pickled: bytes) -> bytes:
    stream = io.BytesIO(pickled)
    sys.path += [entry for entry in pickle.load(stream) if entry not in sys.path]
    function, args, kwargs = pickle.load(stream)
    result: bytes = cloudpickle.dumps(function(*args, **kwargs))
    return result


def run_under_launch(link: DaemonLink) -> None:
    """Everything travels on the job's own connections, so the hosts need share no files."""
    pickled = bytearray()
    while piece := link.request(Fetch(link.rank, len(pickled))):
        pickled += piece
    result = call(bytes(pickled))
    rank = session.rank() if session.is_elastic() and session.is_initialized() else link.rank
    for start in range(0, len(result), run_folder.PIECE_BYTES):
        link.request(Return(link.rank, rank, start, result[start : start + run_folder.PIECE_BYTES]))


def run_under_mpirun(folder: Path) -> None:
    """Rank 0 reads and writes the folder, so it must run on the caller's machine."""
    from shoal.runtime.engines import mpi_world

    is_first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
    pickled = mpi_world.allgather((folder / run_folder.FUNCTION).read_bytes() if is_first else b"")
    results = mpi_world.allgather(call(pickled[0]))
    for rank, result in enumerate(results if is_first else []):
        run_folder.result_file(folder, rank).write_bytes(result)


if __name__ == "__main__":
    if daemon := DaemonLink.from_environment():
        run_under_launch(daemon)
    else:
        try:
            run_under_mpirun(Path(sys.argv[1]))
        except Exception:
            # An orderly exit would wait for ranks that are waiting for this one's result.
            traceback.print_exc()
            os._exit(1)
