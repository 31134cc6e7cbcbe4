"""Making groups, their timeouts, and what shows their calls."""

import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import monitored_barrier
from torch.distributed.distributed_c10d import split_group

from backend.groups import backends
from support.jobs import wait_until
from support.ranks import on_ranks

BRIEF = timedelta(milliseconds=50)
PATIENT = timedelta(minutes=2)


def profile_of(action):
    with torch.profiler.profile(record_shapes=True) as profile:
        action()
    return [each for each in profile.events() if each.name.startswith(("shoal:", "gloo:"))]


@on_ranks(3, "2+1")
def test_the_timeout_ends_every_kind_of_wait_and_then_the_group():
    """A second try would be paired with the others' next call."""
    rank = backends()[0].rank()
    calls = [
        lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True),
        lambda group: dist.all_gather_into_tensor(torch.ones(3), torch.ones(1), group, True),
        lambda group: dist.barrier(group, async_op=True),
        lambda group: (dist.isend if rank else dist.irecv)(torch.ones(1), int(not rank), group),
    ]
    for start in calls:
        hasty = dist.new_group(timeout=BRIEF)
        if rank == 0:
            with pytest.raises(TimeoutError, match=r"timeout of 0:00:00\.05"):
                start(hasty).wait()
            with pytest.raises(RuntimeError, match="an earlier call on this process group"):
                start(hasty)
        dist.barrier()
        hasty.set_timeout(PATIENT)
        if rank == 1 or (rank == 2 and start is not calls[-1]):
            start(hasty).wait()
    hasty = dist.new_group(timeout=BRIEF)
    if rank == 0:
        with pytest.raises(TimeoutError, match="not finished"):
            dist.recv(torch.ones(1), None, hasty)
        with pytest.raises(RuntimeError, match="timeout of"):
            calls[0](hasty).get_future().wait()
    dist.barrier()
    hasty.set_timeout(PATIENT)
    if rank:
        calls[0](hasty).wait()


@on_ranks(3)
def test_a_call_that_nobody_waits_for_has_no_timeout():
    rank = backends()[0].rank()
    hasty, clock = dist.new_group(timeout=BRIEF), dist.new_group(timeout=5 * BRIEF)
    parts = [torch.zeros(1) for _ in range(3)]
    if rank == 0:
        dist.all_gather(parts, torch.ones(1), hasty, async_op=True)
        with pytest.raises(TimeoutError):
            dist.recv(torch.ones(1), None, clock)
    dist.barrier()
    hasty.set_timeout(PATIENT)
    if rank:
        dist.all_gather(parts, torch.ones(1), hasty)
    wait_until(lambda: sum(parts) == 3, "the gathered parts")


@on_ranks(3)
def test_torchs_default_timeout_is_left_to_the_hang_timeout():
    world = backends()[0]
    assert (world._limit, dist.new_group(timeout=PATIENT)._limit) == (None, PATIENT)


@on_ranks(3, "2+1")
def test_a_monitored_barrier_names_who_is_missing_and_can_be_used_again():
    rank = backends()[0].rank()
    monitored_barrier(timeout=PATIENT)
    for absent, names_all, blamed in [({2}, True, "Ranks (1, )?2"), ({1, 2}, False, "Ranks? 1")]:
        if rank in absent:
            dist.barrier()
        with pytest.raises(RuntimeError, match=f"{blamed}.* failed to pass monitoredBarrier"):
            monitored_barrier(timeout=BRIEF, wait_all_ranks=names_all)
        if rank not in absent:
            dist.barrier()
    monitored_barrier(timeout=PATIENT)
    monitored_barrier(backends()[1], PATIENT)


@on_ranks("2+2")
def test_a_split_group_can_be_split_again():
    rank = backends()[0].rank()
    three = split_group(split_ranks=[[3, 1, 2]], group_desc="three")
    assert (three is None) == (rank == 0)
    if three:
        part = split_group(three, [[0, 2], [1]])
        dist.all_reduce(total := torch.tensor(rank), group=part)
        assert (total, dist.get_process_group_ranks(part)) == (
            (2, [2]) if rank == 2 else (4, [1, 3])
        )
        assert (three.group_desc, dist.get_backend(part)) == ("three", "shoal")
    dist.all_reduce(total := torch.tensor(rank), group=dist.new_group())
    assert total == 6
    for mistake in ([], [[]], [[0, 1], [1]], [[4]]):
        with pytest.raises(ValueError, match="split_ranks must be"):
            split_group(split_ranks=mistake)


@on_ranks(3)
def test_in_a_mix_each_device_gets_the_backend_that_it_names():
    rank = backends()[0].rank()
    for mix in (
        "cpu:shoal,cuda:nccl",
        "cpu:gloo,cuda:shoal",
        "cuda:shoal,cpu:gloo",
        "cpu:shoal,cuda:shoal",
    ):
        group = dist.new_group([0, 2], backend=mix)
        if rank == 1:
            continue
        assert (dist.get_backend(group), dist.get_backend_config(group)) == (mix, mix)
        layer = torch.nn.Linear(1, 1)
        model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
        events = profile_of(model(torch.full([1], 1.0 + rank)).backward)
        # Gloo may end its own span only after the profile has stopped.
        names = [each.name for each in events if each.name != "gloo:all_reduce"]
        assert (names, layer.weight.grad) == (["shoal:all_reduce"] * ("cpu:shoal" in mix), 2)
        dist.all_gather_into_tensor(both := torch.zeros(2), torch.full([1], 1.0 * rank), group)
        assert both.tolist() == [0, 2]
        monitored_barrier(group, PATIENT)
        dist.destroy_process_group(group)


@on_ranks(3)
def test_the_profiler_shows_each_call_with_its_shapes():
    backends()

    def communicate():
        first = dist.all_reduce(torch.ones(2, 5), async_op=True)
        dist.all_gather_into_tensor(torch.ones(6), torch.ones(2))
        first.get_future().wait()
        dist.barrier()

    seen = [(each.name, each.input_shapes, each.is_async) for each in profile_of(communicate)]
    assert seen == [
        ("shoal:all_reduce", [[2, 5]], True),
        ("shoal:all_gather", [[2]], True),
        ("shoal:barrier", [], True),
    ]


def test_a_mixed_default_group_writes_the_timeline_and_can_be_made_again(jobs):
    source = """
    import datetime, torch, torch.distributed as dist
    dist.init_process_group("cpu:shoal,cuda:nccl")
    assert dist.get_backend(dist.new_group()) == "cpu:shoal,cuda:nccl"
    dist.all_reduce(torch.ones(3))
    dist.all_gather_object([0, 0], 1)
    if rank == 0:
        unanswered = dist.irecv(torch.zeros(1), 1)
    dist.destroy_process_group()
    dist.init_process_group("shoal", store=dist.HashStore(), rank=rank, world_size=2)
    (dist.send if rank else dist.recv)(message := torch.tensor([7.0 * rank]), 1 - rank)
    assert message == 7
    """
    jobs.launch(2, source, "--preload=torch", "--timeline-filename", "trace.json").succeed()
    names = {each.get("name") for each in json.loads((jobs.folder / "trace.json").read_text())}
    assert {"ALLREDUCE", "ALLGATHER"} <= names
