import sys

import pytest

# Small and large tensors, from and to every rank. Any launcher can run it.
EXERCISE = """
    import socket
    sh.init()
    rank, size = sh.rank(), sh.size()
    for count in (3, 700_000):
        ours = np.full(count, rank + 1.0)
        assert (sh.allreduce(ours, op=sh.Sum) == size * (size + 1) / 2).all()
        assert (sh.broadcast(ours, size - 1) == size).all()
        assert sh.allgather(ours)[::count].tolist() == list(range(1, size + 1))
    places = sh.allgather_object(f"{socket.gethostname()}/{sh.machine_rank()}/{sh.local_rank()}")
    if rank == 0:
        print("places:", *places, flush=True)
"""


@pytest.fixture
def exercise(jobs):
    return [sys.executable, jobs.script(EXERCISE)]


@pytest.fixture
def head(lab, jobs):
    """Starts a command on the head node, and afterwards checks that every host is clean."""
    yield lambda *command, **options: jobs.start(*lab.on("head", *command), **options)
    lab.wait_until_clean()
