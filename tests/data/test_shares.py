"""Shares that follow the ranks' speeds, and SyncBatchNorm under any shares."""

import itertools
import json
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shoal.torch as hvd
from backend.groups import backends
from shoal._data.balancing import Balancer, equal_shares
from shoal._data.work_clock import _Supply
from shoal.torch import elastic
from support.jobs import wait_until
from support.ranks import on_ranks


def simulate(costs, batch_size, limits=None, overhead=0.0, noise=0.0):
    """Each set of shares in turn. `costs` has the ranks' seconds per sample, for each window."""
    size, chance = len(costs[0]), np.random.default_rng(0)
    balancer = Balancer(batch_size, size, *limits or (1, batch_size))
    history = [equal_shares(batch_size, size)]
    for each in costs:
        work = (np.array(each) * history[-1] + overhead) * chance.lognormal(0, noise, size)
        if shares := balancer.observe(work, float(work.max())):
            history.append(shares)
    return history


@given(st.lists(st.floats(1, 20), min_size=2, max_size=9), st.integers(3, 200), st.data())
def test_shares_make_up_the_batch_keep_their_limits_and_come_to_rest(costs, each, data):
    batch_size = each * len(costs) + data.draw(st.integers(0, len(costs) - 1))
    least, most = data.draw(st.integers(1, each)), data.draw(st.integers(each + 1, batch_size))
    history = simulate([costs] * 70, batch_size, (least, most))
    assert len(history) <= 2
    assert sum(history[-1]) == batch_size
    assert least <= min(history[-1]) <= max(history[-1]) <= most
    slots = sorted(cost * count for cost in costs for count in range(least + 1, most + 1))
    best = max([least * max(costs), *slots[: batch_size - least * len(costs)]])
    assert max(np.array(costs) * history[-1]) <= 1.151 * best


def test_noise_moves_no_share_and_a_rank_that_recovers_gets_its_own_back():
    chance, equal = random.Random(0), [30, 30, 30]
    assert simulate([[1, 1, 1]] * 1500, 90, noise=0.2) == [equal]
    # Two of them share a core, and which two changes every few windows.
    turns = [chance.sample([2, 2, 1], 3) for _ in range(500)]
    assert simulate([each for each in turns for _ in range(3)], 90, noise=0.03) == [equal]
    assert simulate([[1, 1, 4]] * 3, 90) == [equal, [40, 40, 10]]
    slow = [[1, 1, 4]] * 400
    assert len(simulate(slow, 90, overhead=5, noise=0.1)) <= 4
    assert simulate(slow + [[1, 1, 1]] * 100, 90, overhead=5, noise=0.1)[-1] == equal


def simulate_loaders(costs):
    """The loader workers are all the work, and a rank feels only those that are the slowest."""
    balancer, supplies = Balancer(72, 3, 1, 48), [_Supply() for _ in range(3)]
    history = [[24, 24, 24]]
    for each in costs:
        shares = history[-1]
        step, work = max(np.multiply(each, shares)), []
        for supply, cost, share in zip(supplies, each, shares, strict=True):
            starved = cost if cost * share == step else 0
            remembered = supply.update(starved, step / share, 0.2 * (share < 24))
            work.append(max(starved, remembered, 0.05) * share)
        if moved := balancer.observe(np.array(work), step):
            history.append(moved)
    return history


def test_shares_settle_where_loader_workers_are_what_is_slow():
    assert simulate_loaders([[1, 1, 1]] * 1000) == [[24, 24, 24]]
    history = simulate_loaders([[1, 4, 1.01]] * 50)
    assert max(np.multiply(history[-1], [1, 4, 1.01])) < 1.1 * 32
    # The slow rank tries a larger share ever more rarely. This is ten minutes.
    assert len(simulate_loaders([[1, 4, 1.01]] * 3000)) < 12
    assert simulate_loaders([[1, 4, 1]] * 5 + [[1, 1, 1]] * 500)[-1] == [24, 24, 24]


def build(synced=False):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 6), *[nn.BatchNorm1d(6)] * synced, nn.Tanh(), nn.Linear(6, 2)]
    model = nn.Sequential(*layers).double()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def loss(model, inputs):
    return (model(inputs) - inputs[:, :2]).square().mean()


def table(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1)).double()


@pytest.mark.parametrize("kind", ["plain", "loader workers", "sharded", "DDP", "FSDP", "synced"])
@on_ranks("2+1")
def test_a_slow_rank_gets_fewer_samples_and_the_weights_stay_the_same(kind):
    data, cap = table(24 * 16 + 5), 3 if kind in ("sharded", "DDP") else None
    model, optimizer = build(kind == "synced")
    model = hvd.SyncBatchNorm.convert_sync_batchnorm(model)
    if kind == "DDP":
        backends()
        reducer = model = nn.parallel.DistributedDataParallel(model)
    elif kind == "FSDP":
        backends()
        reducer = fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    else:
        wrap = hvd.ShardedOptimizer if kind == "sharded" else hvd.DistributedOptimizer
        reducer = optimizer = wrap(optimizer, model.named_parameters())
    sampler = elastic.GlobalBatchSampler(data, 24, cap, shuffle=False)
    # The ranks read ahead by different numbers of steps.
    workers = hvd.rank() % 3 if kind == "loader workers" else 0
    loader, steps, has_moved = (
        DataLoader(data, batch_sampler=sampler, num_workers=workers),
        0,
        False,
    )
    while not has_moved:
        assert sampler.epoch < 20
        passes = len(sampler)
        for step in sampler.steps(loader, reducer):
            optimizer.zero_grad()
            share = 0
            for inputs, weight in step:
                assert len(inputs) <= (cap or 16)
                time.sleep(0.008 * len(inputs) * (hvd.rank() == 1))
                (loss(model, inputs) * weight).backward()
                share, passes = share + len(inputs) * bool(weight), passes - 1
            optimizer.step()
            shares, steps = hvd.allgather_object(share), steps + 1
            has_moved |= sum(shares) == 24 and shares[1] <= 4
        assert passes == 0 or has_moved
    # The next epoch begins with those shares.
    assert len(next(iter(sampler))) <= 4 or hvd.rank() != 1
    assert len(sampler) == len(list(iter(sampler)))
    alone, plain = build(kind == "synced")
    for inputs in itertools.islice(itertools.cycle(data.split(24)), steps):
        plain.zero_grad()
        loss(alone, inputs).backward()
        plain.step()
    whole = [getattr(each, "full_tensor", each.clone)() for each in model.state_dict().values()]
    assert_close(whole, [*alone.state_dict().values()], rtol=0, atol=1e-9)


@on_ranks(3)
def test_shares_stay_equal_if_asked_or_if_a_change_would_alter_the_result():
    data = table(12 * 16)
    cases = []
    for kind in ("off", "decentralized", "loaded already"):
        model, optimizer = build()
        if kind == "decentralized":
            optimizer = hvd.DistributedAdaptThenCombineOptimizer(optimizer, model)
        else:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        sampler = elastic.GlobalBatchSampler(data, 12, shuffle=False, balance=kind != "off")
        loader = DataLoader(data, batch_sampler=sampler)
        is_listed = kind == "loaded already" and hvd.rank() == 0
        cases.append((model, optimizer, sampler, list(loader) if is_listed else loader))
    for model, optimizer, sampler, loader in cases:
        for step in sampler.steps(loader, optimizer):
            optimizer.zero_grad()
            ((inputs, weight),) = [
                (inputs, time.sleep(0.07 * (hvd.rank() == 1)) or weight) for inputs, weight in step
            ]
            (loss(model, inputs) * weight).backward()
            optimizer.step()
            assert (len(inputs), weight) == (4, 1)
        assert len(next(iter(sampler))) == 4


@on_ranks(3, 5)
def test_sync_batch_norm_takes_each_round_of_micro_batches_as_one_batch():
    # Equal numbers of micro-batches, unequal ones, and ranks with no sample at all.
    for batch_size, cap in [(15, None), (16, 5), (11, 2), (2, None)]:
        data = table(2 * batch_size + 2)
        (model, optimizer), (alone, plain) = build(True), build(True)
        model = hvd.SyncBatchNorm.convert_sync_batchnorm(model)
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        sampler, seen = elastic.GlobalBatchSampler(data, batch_size, cap), []
        for step in sampler.steps(sampler, optimizer):
            optimizer.zero_grad()
            rounds = []
            for samples, weight in step:
                (loss(model, data[samples]) * weight).backward()
                rounds.append(list(itertools.chain(*hvd.allgather_object(samples * bool(weight)))))
            optimizer.step()
            plain.zero_grad()
            for each in rounds:
                (loss(alone, data[each]) * len(each) / sum(map(len, rounds))).backward()
                seen += each
            plain.step()
            assert cap or len(rounds) == 1
        assert sorted(seen) == list(range(len(data)))
        assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-9)


def test_status_shows_the_shares_which_a_replacement_learns_again(training, jobs):
    slowly = "lambda _, inputs: time.sleep(0.01 * len(inputs[0]) * rank)"
    job = training.launch(
        "-np 2 --min-np 1", extra=f"is_hooked=bool(model.register_forward_pre_hook({slowly}))"
    )

    def status(*flags):
        return jobs.start("shoal", "status", "--job", str(job.process.pid), *flags).succeed().stdout

    def has_moved():
        shares = [rank["share"] for rank in json.loads(status("--json"))["ranks"]]
        return len(shares) == 2 and None not in shares and min(shares) == 1 / 7 and sum(shares) == 1

    training.wait_for_steps(job, 2)
    wait_until(has_moved, "unequal shares")
    training.kill(job, 0)
    job.wait_for("after a replacement")
    wait_until(has_moved, "unequal shares again")
    assert all(text in status() for text in ("share", "14.3%"))
    training.finish(job, size=2)
