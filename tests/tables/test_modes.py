"""The four modes, beside one process."""

import copy
import functools
import itertools
import pickle
import tempfile
import time
import zlib

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

import shoal.torch as hvd
from backend.groups import backends
from shoal.torch import ps
from support.jobs import wait_until
from support.ranks import on_ranks
from tables.twins import IDS, Twins

SGD = functools.partial(optim.SGD, lr=0.002)
SPARSE_ADAM = functools.partial(optim.SparseAdam, lr=0.01)
# Each with the optimizer that torch has for a sparse embedding beside it.
OPTIMIZERS = [
    (SGD, None),
    (functools.partial(optim.Adagrad, lr=0.01, lr_decay=0.1, initial_accumulator_value=0.2), None),
    (functools.partial(optim.Adam, lr=0.01), SPARSE_ADAM),
]


def first_row(name, seed, id, width):
    """Snapshots rely on this: rows that were never written are not in them."""

    def mix(word):
        for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
            word = (word % 2**64 ^ word % 2**64 >> shift) * factor
        return word % 2**64

    golden = 0x9E3779B97F4A7C15
    stream = mix(mix((seed << 32 | zlib.crc32(name.encode())) + golden) ^ id)
    return [((mix(stream + golden * (n + 1)) >> 32) / 2**31 + 1) % 2 - 1 for n in range(width)]


def counter(mode, **options):
    """Each step adds one to a row and to a dense weight."""
    model = nn.ParameterDict({"weight": torch.zeros(5000)})
    model.table = ps.Embedding(1, init_range=0)
    optimizer = ps.DistributedOptimizer(optim.SGD(model.parameters(), 1), model, mode, **options)

    def step():
        optimizer.zero_grad()
        (-model.table(IDS).sum() - model.weight.sum()).backward()
        optimizer.step()

    return (
        optimizer,
        step,
        lambda: torch.cat([model.table(IDS)[:, 0], model.weight]).unique().tolist(),
    )


@on_ranks(1, 3, "2+1")
def test_sync_equals_one_process():
    for makers in OPTIMIZERS:
        twins = Twins(*makers)
        optimizer = ps.DistributedOptimizer(twins.inner, twins.model)
        for step in range(6):
            batches = twins.batches(step, hvd.size())
            twins.step(optimizer, batches[hvd.rank()])
            twins.step_alone(batches.flatten(0, 1))
        twins.check()
        assert optimizer.global_step == 6


@on_ranks("2+1")
def test_every_option_of_the_dense_rules_is_torchs():
    makers = [
        functools.partial(SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
        functools.partial(SGD, momentum=0.9, nesterov=True, maximize=True),
        functools.partial(optim.Adagrad, weight_decay=0.1, eps=0.01),
        functools.partial(optim.Adam, betas=(0.5, 0.7), weight_decay=0.1, eps=0.01),
        functools.partial(optim.AdamW, weight_decay=0.3),
    ]
    for make in makers:
        model, alone = Twins._head(700), Twins._head(700)
        plain = make(alone.parameters())
        served = ps.DistributedOptimizer(
            make(model.parameters()), model, lr_schedule=lambda n: 0.5**n
        )
        schedule = optim.lr_scheduler.ExponentialLR(plain, 0.5)
        for step in range(4):
            inputs = torch.randn(3, 2, 6, generator=torch.manual_seed(step)).double()
            for each, optimizer, batch in [
                (model, served, inputs[hvd.rank()]),
                (alone, plain, inputs.flatten(0, 1)),
            ]:
                optimizer.zero_grad()
                each(batch).square().mean().backward()
                optimizer.step()
            schedule.step()
        assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-10)


@on_ranks(1, "2+1")
def test_a_head_without_a_gradient_is_left_alone_and_a_copy_can_be_distributed_again():
    makers = [
        functools.partial(SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
        functools.partial(optim.Adagrad, lr_decay=0.5, weight_decay=0.1),
        functools.partial(optim.AdamW, weight_decay=0.3),
    ]
    modes = [("sync", {})] + [("half_async", {"max_merge": 1})] * (hvd.size() == 1)
    for make, (mode, options) in itertools.product(makers, modes):
        model, alone = (nn.ModuleList(Twins._head(n) for n in (700, 3, 600)) for _ in range(2))
        served = ps.DistributedOptimizer(make(model.parameters()), model, mode, **options)
        plain = make(alone.parameters())
        for step, heads in enumerate([(0, 0, 0), (1, 0, 0), (2, 2, 2), (0, 1, 2), (1, 1, 1)]):
            inputs = torch.randn(3, 2, 6, generator=torch.manual_seed(step)).double()
            for each, optimizer, ranks in [
                (model, served, [hvd.rank()]),
                (alone, plain, range(hvd.size())),
            ]:
                optimizer.zero_grad()
                for rank in ranks:
                    (each[heads[rank]](inputs[rank]).square().mean() / len(ranks)).backward()
                optimizer.step()
            saved = served.state_dict()
            served.load_state_dict(saved | {"missed_steps": {}})
            served.load_state_dict(saved)
        assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-10)
    model, twin = pickle.loads(pickle.dumps((model, served)))
    assert twin.state_dict() == served.state_dict()
    with pytest.raises(RuntimeError, match="its state stays on the servers"):
        twin.step()
    ps.DistributedOptimizer(twin, model).step()


@on_ranks(1, "2+1")
def test_geo_with_one_worker_equals_local_training():
    alone = hvd.add_process_set([2]) if hvd.size() > 1 else hvd.global_process_set
    for makers in OPTIMIZERS:
        twins = Twins(*makers)
        if alone.included():
            optimizer = ps.DistributedOptimizer(
                twins.inner, twins.model, "geo", k_steps=3, process_set=alone
            )
            for step in range(11):
                twins.step(optimizer, batch := twins.batches(step, 1)[0])
                twins.step_alone(batch)
            optimizer.synchronize()
            twins.check()
    hvd.remove_process_set(alone)


@on_ranks(3, "2+1")
def test_no_push_is_lost_or_applied_twice():
    for mode, options, total in [
        ("async", {"max_merge": 3, "send_queue_size": 5}, 20 + 40 + 60),
        ("geo", {"k_steps": 7}, (20 + 40 + 60) / 3),
    ]:
        optimizer, step, values = counter(mode, **options)
        for _ in range(20 * (hvd.rank() + 1)):
            step()
        optimizer.synchronize()
        assert all(each == pytest.approx(total) for each in values())
        assert optimizer.global_step == 40


@on_ranks("2+1")
def test_async_waits_for_nobody_and_its_pushes_reach_a_rank_that_sleeps():
    optimizer, step, values = counter("async", send_queue_size=1)
    for _ in range(30 if hvd.rank() == 2 else 0):
        step()
    if hvd.rank() < 2:
        wait_until(lambda: max(values()) >= 29, "the pushes")
    optimizer.synchronize()
    assert values() == [30]


@on_ranks(3, "2+1")
def test_half_async_bounds_staleness():
    optimizer, step, values = counter("half_async", max_merge=3)
    for count in range(1, 11):
        time.sleep(0.01 * (hvd.rank() == 0))
        step()
        merged = count - count % 3
        assert 3 * merged <= min(values()) <= max(values()) <= 3 * merged + 2 * 3
    optimizer.synchronize()
    assert values() == [30]


@on_ranks("2+1")
def test_buffers_are_averaged_or_summed():
    for mode in ("sync", "async", "half_async", "geo"):
        model = nn.BatchNorm1d(2, momentum=1)
        model.register_buffer("seen", torch.tensor(100))
        optimizer = ps.DistributedOptimizer(
            SGD(model.parameters()), model, mode, summed_buffers=["seen"]
        )
        model(torch.full((4, 2), 3.0 * hvd.rank()))
        model.seen += 4
        optimizer.step()
        optimizer.synchronize()
        assert_close(model.running_mean, torch.full((2,), 3.0))
        assert (model.seen, model.num_batches_tracked) == (112, 1)


@on_ranks(3, "2+1")
def test_an_embedding_trains_beside_the_allreduce_optimizers():
    for distribute in (hvd.DistributedOptimizer, hvd.ShardedOptimizer):
        twins = Twins(*OPTIMIZERS[-1], width=5)
        optimizer = distribute(twins.inner, twins.model.named_parameters())
        twins.table(IDS).sum().backward()  # `zero_grad` drops this.
        optimizer.synchronize()
        for step in range(4):
            twins.step(optimizer, (batches := twins.batches(step, 3))[hvd.rank()])
            twins.step_alone(batches.flatten(0, 1))
        twins.check()


@on_ranks("1+1")
def test_stages_keep_their_dense_layers_and_share_the_servers():
    backends()
    twins, first = Twins(SGD, width=5), hvd.add_process_set([0])
    early, late = twins.model[1][:2], twins.model[1][2:]
    optimizers = [SGD((late if hvd.rank() else early).parameters())]
    if first.included():
        optimizers += [
            ps.DistributedOptimizer(SGD(twins.table.parameters()), twins.table, process_set=first)
        ]
    for step in range(4):
        twins.model.zero_grad()
        twins.step_alone(batch := twins.batches(step, 1)[0])
        passed = torch.empty(5, 5, dtype=torch.float64)
        if hvd.rank() == 0:
            dist.send((hidden := early(twins.table(IDS[batch]))).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        else:
            dist.recv(passed, 0)
            (late(passed.requires_grad_()) - 1).square().mean().backward()
            dist.send(passed.grad, 0)
        for optimizer in optimizers:
            optimizer.step()
    hvd.broadcast_parameters(early.state_dict(), 0)
    hvd.broadcast_parameters(late.state_dict(), 1)
    twins.check()
    hvd.remove_process_set(first)


@on_ranks(1, "2+1")
def test_rows_depend_only_on_id_name_and_seed_and_can_be_exported():
    table = ps.Embedding(2, "exported", seed=5, init_range=1)
    many = torch.arange(-200_000, 200_000) * 2**40
    assert_close(
        table(torch.tensor(7)), torch.tensor(first_row("exported", 5, 7, 2)), rtol=0, atol=1e-7
    )
    assert_close(
        torch.stack(torch.std_mean(table(many))), torch.tensor([3**-0.5, 0]), rtol=0, atol=0.01
    )
    assert table(many[:0]).shape == (0, 2)
    assert_close(copy.deepcopy(table)(IDS), table(IDS))
    hvd.barrier()
    if hvd.rank() == hvd.size() - 1:
        table.assign(many, rows := torch.randn(len(many), 2))
        model = nn.Sequential(table, nn.Linear(2, 1).bfloat16())
        with tempfile.TemporaryDirectory() as folder:
            ps.export(model, f"{folder}/model.safetensors")
            saved = safetensors.torch.load_file(f"{folder}/model.safetensors")
        expected = {
            "0.ids": many,
            "0.weight": rows,
            "1.weight": model[1].weight,
            "1.bias": model[1].bias,
        }
        assert_close(saved, expected, rtol=0, atol=0)
    hvd.barrier()
    assert_close(table.ids(), many)
    for id in IDS[:8]:
        with pytest.raises(hvd.MismatchError, match="the servers have the table"):
            ps.Embedding(3, "exported")(id)


@on_ranks(3)
def test_what_cannot_work_is_refused_at_construction():
    model = nn.Linear(1, 1)
    for make, options, message in [
        (optim.RMSprop, {}, "but not RMSprop"),
        (functools.partial(optim.Adam, amsgrad=True), {}, "with amsgrad"),
        (optim.SparseAdam, {}, "cannot step dense"),
        (SGD, {"mode": "fast"}, "mode must be one of"),
        (SGD, {"k_steps": 2}, "k_steps has no meaning in the mode 'sync'"),
        (SGD, {"mode": "half_async", "send_queue_size": 2}, "send_queue_size has no meaning"),
        (SGD, {"mode": "async", "max_merge": 3, "send_queue_size": 2}, "cannot be above"),
        (SGD, {"mode": "geo", "k_steps": 0}, "above zero"),
        (SGD, {"summed_buffers": ["seen"]}, "'seen', which is no buffer"),
        (SGD, {"mode": "geo", "k_steps": 1 + hvd.rank()}, "workers disagree"),
    ]:
        with pytest.raises(ValueError, match=message):
            ps.DistributedOptimizer(make(model.parameters()), model, **options)
    with pytest.raises(ValueError, match="needs no number of rows"):
        ps.Embedding(1000, 16)
    with pytest.raises(TypeError, match="int64 or int32"):
        ps.Embedding(1)(torch.ones(1))
