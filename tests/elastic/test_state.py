"""States and samplers, in jobs of fixed size."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal.torch as hvd
from shoal.torch import elastic
from shoal.torch.elastic import state as handlers
from support.ranks import on_ranks


def build_state(seed):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64))
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    return elastic.TorchState(
        model,
        optimizer,
        schedule=torch.optim.lr_scheduler.StepLR(optimizer, 1),
        scaler=torch.amp.GradScaler("cpu", growth_interval=1),
        loader=StatefulDataLoader(range(100)),
        for_torch=torch.Generator().manual_seed(seed),
        for_numpy=np.random.default_rng(seed),
        for_python=random.Random(seed),
        history=[seed],
        table=np.full(50_001, seed, np.int8).repeat(3),
        odd={"empty": torch.empty(0, 2), "bf16": torch.rand(3).bfloat16(), "c": torch.rand(2) * 1j},
    )


def advance(state):
    """Changes everything in place, and returns what it saw."""
    state.optimizer.zero_grad()
    noise = torch.rand(2, 64, 4, 4, generator=state.for_torch)
    state.scaler.scale(state.model(noise).pow(3).mean()).backward()
    state.scaler.step(state.optimizer)
    state.scaler.update()
    state.schedule.step()
    state.history.append(state.for_numpy.random() + state.for_python.random())
    state.table += 1
    state.odd["bf16"] *= 2
    seen = [state.model.state_dict(), state.optimizer.state_dict()["state"], state.history]
    seen += [state.schedule.get_last_lr(), state.scaler.get_scale(), state.table, state.odd]
    return copy.deepcopy(seen)


@on_ranks(1, 3, "2+1")
def test_everything_is_synced_committed_and_restored():
    state, reference = build_state(hvd.rank()), build_state(0)
    model = state.model
    for each in (state, reference) if hvd.rank() == 0 else (reference,):
        advance(each)  # The other ranks' Adam has never stepped.

    def body(state):
        torch.testing.assert_close(advance(state), advance(reference), rtol=0, atol=0)
        batches = iter(state.loader)
        next(batches)
        state.commit()
        expected = advance(reference)
        for _ in range(2):
            torch.testing.assert_close(advance(state), expected, rtol=0, atol=0)
            state.scaler.unscale_(state.optimizer)
            state.restore()
            assert state.model[0].weight.grad is None
            assert next(iter(state.loader)).item() == 1
        assert state.model is model
        moment = state.optimizer.state[model[0].weight]["exp_avg"]
        assert moment.is_contiguous(memory_format=torch.channels_last)
        return "result"

    assert elastic.run(body)(state) == "result"


@on_ranks(3)
def test_many_commits_use_two_buffers_a_node():
    import psutil

    def body(state):
        for number in range(30):
            state.big.fill_(number)
            state.commit()
        state.big.zero_()
        state.restore()
        assert state.big.unique().tolist() == [29]

    elastic.run(body)(elastic.ObjectState(big=torch.zeros(10**6 + 1)))
    mapped = {each.addr for each in psutil.Process().memory_maps(False) if "-commit" in each.path}
    assert len(mapped) == 2


@on_ranks(1)
def test_outside_run_a_state_keeps_a_private_copy():
    model = nn.Linear(1, 1)
    weight, state = model.weight.item(), elastic.TorchState(model, batch=0, seen=[])
    state.untracked = 1
    for expected in (0, 5):
        model.weight.data += 1
        state.batch, state.untracked = 9, 2
        state.seen.append(1)
        state.restore()
        assert (state.batch, state.seen, state.untracked) == (expected, [], 2)
        assert model.weight.item() == weight
        state.batch = 5
        state.commit()
    with pytest.raises(ValueError, match="'commit' cannot be part of a state"):
        elastic.ObjectState(commit=1)
    with pytest.raises(TypeError, match="cannot save the state's 'batches'"):
        elastic.ObjectState(batches=(each for each in []))
    with pytest.raises(TypeError, match="must be a State, not Linear"):
        elastic.run(print)(model)


@on_ranks(3)
def test_a_part_may_be_replaced_by_one_of_any_kind():
    def body(state):
        state.model, state.optimizer = nn.Linear(2, 2), random.Random(0)
        state.noise = [1]
        nn.init.ones_(state.model.weight)
        model, generator = state.model, state.optimizer
        state.commit()
        nn.init.zeros_(model.weight)
        drawn = generator.random()
        state.noise.append(2)
        state.restore()
        assert (model.weight.sum(), generator.random(), state.noise) == (4, drawn, [1])

    for call in (body, elastic.run(body)):
        call(elastic.TorchState(nn.Linear(1, 1), noise=torch.Generator()))


@on_ranks(3)
def test_a_users_own_state_and_handlers():
    calls = []

    class Handler(handlers.StateHandler):
        def save(self):
            calls.append("save")

        def restore(self):
            calls.append("restore")

        def sync(self):
            self.value[:] = hvd.broadcast_object(self.value)

    class Own(elastic.State):
        def save(self):
            calls.append("own save")

        def sync(self):
            calls.append("own sync")

    registry = handlers.get_handler_registry()
    handlers.set_handler_registry([(bytearray, Handler), *registry])
    state = elastic.TorchState(special=bytearray([hvd.rank()]))
    handlers.set_handler_registry(registry)
    elastic.run(lambda state: state.restore())(state)
    assert (state.special, calls[-2:]) == (b"\0", ["restore", "save"])
    with pytest.raises(SystemExit):
        elastic.run(lambda _: sys.exit())(Own())
    assert calls[-2:] == ["own sync", "own save"]


@on_ranks(3)
def test_elastic_sampler_deals_what_is_left():
    order = list(range(10))
    random.Random(4 + 1).shuffle(order)
    sampler = elastic.ElasticSampler(range(10), seed=4)
    sampler.set_epoch(1)
    sampler.record_batch(0, 3)
    assert (list(sampler), len(sampler)) == ((order + order[:2])[hvd.rank() :: 3], 4)
    sampler.load_state_dict(sampler.state_dict())
    assert list(sampler) == order[9:]  # The padding exceeds the remainder.
    sampler.record_batch(1, 3)
    sampler.reset()
    assert (list(sampler), len(sampler)) == ([], 0)


@on_ranks(1, 3, 5)
def test_global_batches_do_not_depend_on_the_size():
    choices = random.Random(0)
    for case in range(25):
        count, batch_size, cap = (choices.randint(1, top) for top in (40, 12, 5))
        drop_last, op = choices.random() < 0.3, choices.choice([hvd.Sum, hvd.Average])
        weights = nn.Parameter(torch.zeros(count, dtype=torch.float64))
        named = [(f"weights {case}", weights)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weights], lr=0), named, op=op)
        sampler = elastic.GlobalBatchSampler(range(count), batch_size, cap, True, case, drop_last)
        loader = DataLoader(range(count), batch_sampler=sampler, num_workers=case == 0)
        order = torch.tensor(np.random.RandomState([case, 0]).permutation(count))
        batches = [
            each for each in order.split(batch_size) if len(each) == batch_size or not drop_last
        ]
        assert sampler.steps_per_epoch == len(batches)
        for number, step in enumerate(sampler.steps(loader, optimizer)):
            optimizer.zero_grad()
            for samples, weight in step:
                assert 1 <= len(samples) <= cap
                (weights[samples].mean() * weight).backward()
            optimizer.step()
            expected = torch.zeros_like(weights).index_fill(
                0, batches[number], 1 / len(batches[number])
            )
            torch.testing.assert_close(weights.grad, expected, rtol=0, atol=1e-15)
            assert sampler.state_dict()["position"] == sum(map(len, batches[: number + 1]))
        settings = {"length": count, "batch_size": batch_size, "drop_last": drop_last}
        settings |= {"shuffle": True, "seed": case, "always_lists": False}
        assert sampler.state_dict() == {"epoch": 1, "position": 0, **settings}
    with pytest.raises(ValueError, match="must have this sampler as its batch_sampler"):
        next(sampler.steps(DataLoader(range(3)), optimizer))
    sampler = elastic.GlobalBatchSampler(range(50), 10)
    with pytest.raises(RuntimeError, match="every micro-batch of a step must be used"):
        list(sampler.steps(sampler, optimizer))
