"""Ranks that run out of data before the others."""

import time

import pytest
import torch

import shoal.torch as hvd
from support.ranks import on_ranks

LAYOUTS = (3, "2+1", "1+2", "2+2", "2 gloo-workers")


@on_ranks(1, *LAYOUTS)
def test_joined_ranks_add_zeros():
    rank, size = hvd.rank(), hvd.size()
    for order in (range(size), range(size)[::-1]):
        for step in range(2 * order[rank] + 1):
            active = sum(2 * each >= step for each in order)
            large = hvd.allreduce_async(torch.ones(300_000), name="large", prescale_factor=2)
            assert hvd.allreduce(torch.tensor(size, dtype=torch.int16)) == active
            assert hvd.allreduce(torch.ones(2).half(), op=hvd.Sum).tolist() == [active] * 2
            assert torch.allclose(hvd.synchronize(large), torch.tensor(2 * active / size))
        if order[rank] == size - 1:
            time.sleep(0.2)  # So that it is last by more than any delay.
        assert hvd.join() == order.index(size - 1)
        assert hvd.allgather_object(rank) == list(range(size))


@on_ranks(*LAYOUTS)
def test_a_request_that_is_in_flight_when_its_rank_joins_finishes():
    for owner in list(range(hvd.size())) * 3:
        handle = hvd.rank() == owner and hvd.allreduce_async(torch.ones(2), name="own", op=hvd.Sum)
        hvd.join()
        hvd.barrier()
        assert not handle or hvd.synchronize(handle).tolist() == [1, 1]


@on_ranks(*LAYOUTS)
def test_what_needs_a_joined_ranks_data_raises_and_leaves_the_job_usable():
    rows = torch.ones(hvd.size())
    needy = [
        lambda: hvd.allgather(rows),
        lambda: hvd.broadcast(rows, 0, "named"),
        lambda: hvd.alltoall(rows),
        lambda: hvd.reducescatter(rows, "named"),
        lambda: hvd.allreduce(rows, op=hvd.Adasum),
    ]
    if hvd.rank() < hvd.size() - 1:
        for collective in needy:
            with pytest.raises(hvd.HorovodInternalError, match="but join on rank"):
                collective()
        hvd.barrier()
    hvd.join()
    assert [collective().sum() for collective in needy] == [
        len(rows) ** 2,
        *[len(rows)] * 2,
        1,
        len(rows),
    ]


UNEVEN = """
import torch
import shoal.torch as hvd
hvd.init()
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 1)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
first = model.bias.item()

@hvd.elastic.run
def train(state):
    for state.epoch in range(state.epoch, 2):
        for _ in range(5 + 3 * rank):
            optimizer.zero_grad()
            model(torch.ones(2)).backward()
            optimizer.step()
            state.step_done()
            if rank:
                time.sleep(PAUSE)
        if JOINS:
            hvd.broadcast_parameters(model.state_dict(), hvd.join())
        state.commit()

train(hvd.elastic.TorchState(model, optimizer, epoch=0))
print(round(first - model.bias.item(), 3))
"""


def test_five_and_eight_batches_finish_with_join_and_are_named_without(jobs):
    flags = ["--preload=torch", "--stall-check-shutdown-time-seconds=1.5", "--commit-interval=0"]
    job = jobs.launch(2, f"JOINS, PAUSE = True, 0.6{UNEVEN}", *flags).succeed()
    assert job.lines(0) == job.lines(1) == ["13.0"]
    job = jobs.launch(2, f"JOINS, PAUSE = False, 0{UNEVEN}", *flags)
    assert job.wait() == 1
    assert 'for rank 0 in allreduce "' in job.report
    assert 'allreduce "bias"' in job.report
