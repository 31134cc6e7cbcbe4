"""What passes a stated limit is refused at once, and with the limit's name."""

import pytest
import torch

import shoal.torch as hvd
from shoal._collectives.team import Team
from shoal.runtime.protocol import wire
from shoal.runtime.protocol.requests import Set
from support.ranks import on_ranks

FILES = {
    "long": "a" * 254,
    "many": "".join(f"host{number}\n" for number in range(4097)),
    "large": "# " + "x" * (1 << 20),
    "spaces": "a" + " " * ((1 << 20) - 9) + "b",
    "port": "a port=65536",
}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-np 1025", "holds at most 1024 ranks"),
        ("-np 1048577", "a job has at most 1048576 ranks"),
        ("--hostfile long", "has over 253 characters"),
        ("--hostfile many", "a job has at most 4096"),
        ("--hostfile large", "larger than the limit of 1 MiB"),
        ("--hostfile spaces", "cannot read 'b'"),
        ("--hostfile port", "'65536' is not a port"),
        ("--hostfile ~nobody-at-all/hosts", "cannot read ~nobody-at-all/hosts"),
    ],
)
def test_launch(jobs, flags, message):
    for name, text in FILES.items():
        (jobs.folder / name).write_text(text)
    job = jobs.start("launch", *flags.split(), "true")
    assert job.wait(20) == 2
    assert message in job.stderr


def test_messages():
    with pytest.raises(wire.ProtocolError, match="exceeds 16777216"):
        wire.encode(Set("key", bytes(wire.MAX_MESSAGE_BYTES), 1))


@on_ranks(2, "2+1")
def test_requests_in_flight_and_long_names():
    def fill_queue():
        return [hvd.allreduce_async(torch.ones(1), name=f"{'n' * 999}{i}") for i in range(16384)]

    if hvd.rank() == 0:
        handles = fill_queue()
        with pytest.raises(RuntimeError, match="16384 requests in flight, which is the limit"):
            hvd.allreduce_async(torch.ones(1))
    Team(range(hvd.size()), "limits").barrier()  # It needs no room in the queue.
    if hvd.rank() != 0:
        handles = fill_queue()
    assert all(hvd.synchronize(handle) == 1 for handle in handles)
