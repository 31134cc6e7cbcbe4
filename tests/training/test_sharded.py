"""ShardedOptimizer, and DistributedOptimizer's further options, beside one process."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shoal.torch as hvd
from shoal.torch._optimizers import buckets
from support.ranks import on_ranks

OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    functools.partial(torch.optim.Adagrad, lr=0.1),
    functools.partial(torch.optim.NAdam, lr=0.01),
]


def twins(make=OPTIMIZERS[1]):
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 1))
    model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
    model[2].bias.requires_grad_(False)
    for each in (model, copy.deepcopy(model)):
        groups = [{"params": each[0].parameters(), "lr": 0.02}, {"params": each[2:].parameters()}]
        yield each, make(groups)


def train(model, optimizer, ranks, steps=range(3), clip=None):
    for step in steps:
        batches = torch.randn(hvd.size(), 2, 4, 2, 3, 3, generator=torch.manual_seed(step)).double()
        optimizer.zero_grad(set_to_none=step != 1)
        for half in batches[ranks].unbind(1):
            model(half.flatten(0, 1)).square().mean().backward()
        if clip:
            clip(0.1)
        optimizer.step()


@on_ranks(1, 3, "2+1", "2+2", "2 gloo-workers")
def test_sharded_training_matches_one_process():
    usual, buckets._BUCKET_BYTES = buckets._BUCKET_BYTES, 700
    for make in OPTIMIZERS:
        (model, inner), (alone, plain) = twins(make)
        for each in ((model, inner), (alone, plain)):
            train(*each, slice(None), [9])
        plain.load_state_dict(plain.state_dict())  # It casts the scalars, as sharding does.
        sharded = hvd.ShardedOptimizer(inner, model.named_parameters(), backward_passes_per_step=2)
        for optimizer in (sharded, plain):
            torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
        train(model, sharded, [hvd.rank()], clip=sharded.clip_grad_norm_)
        train(
            alone,
            plain,
            slice(None),
            clip=lambda norm, m=alone: nn.utils.clip_grad_norm_(m.parameters(), norm),
        )
        assert_close(model.state_dict(), alone.state_dict())
        assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
        whole = sharded.consolidate_state_dict()
        expected = {n: each for n, each in plain.state_dict()["state"].items() if n != 3}
        assert_close(whole["state"], expected)
        assert whole["param_groups"] == plain.state_dict()["param_groups"]
        plain.load_state_dict(copy.deepcopy(whole))
        sharded.load_state_dict(whole)
        sharded.load_state_dict(sharded.state_dict())
        train(model, sharded, [hvd.rank()])
        train(alone, plain, slice(None))
        assert_close(model.state_dict(), alone.state_dict())
    buckets._BUCKET_BYTES = usual


@on_ranks(3)
def test_a_state_restores_its_own_shard_outside_run():
    (model, inner), (alone, plain) = twins()
    sharded = hvd.ShardedOptimizer(inner, model.named_parameters(), backward_passes_per_step=2)
    train(model, sharded, [hvd.rank()], [0])
    state = hvd.elastic.TorchState(model, sharded)
    train(model, sharded, [hvd.rank()], [8, 9])
    state.restore()
    train(model, sharded, [hvd.rank()], [1, 2])
    train(alone, plain, slice(None))
    assert_close(model.state_dict(), alone.state_dict())


@on_ranks(3, "2+2")
def test_each_rank_keeps_its_share_of_the_state():
    model = nn.Linear(600, 500)
    optimizer = hvd.ShardedOptimizer(torch.optim.Adam(model.parameters()))
    model(torch.ones(600)).sum().backward()
    optimizer.step()
    kept = sum(
        v.untyped_storage().nbytes() for each in optimizer.state.values() for v in each.values()
    )
    assert 0 <= kept - 2 * 4 * 601 * 500 / hvd.size() < 16


@on_ranks(3)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    model = nn.Linear(8, 1)
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.ShardedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    scaler = torch.amp.GradScaler("cpu")
    for first, moves in [(float("inf") if hvd.rank() == 1 else 1, False), (1, True)]:
        before = model.weight.clone()
        optimizer.zero_grad()
        scaler.scale(model(torch.tensor([first, *[1.0] * 7])).sum()).backward()
        optimizer.synchronize()
        scaler.step(optimizer)
        scaler.update()
        assert_close(model.weight, before - 0.1 * moves)


@on_ranks(3)
def test_finite_half_gradients_are_no_overflow_though_their_sum_is():
    weight = nn.Parameter(torch.zeros(3000, dtype=torch.float16))
    optimizer = hvd.ShardedOptimizer(torch.optim.SGD([weight], 1 / 128))
    (128 * weight).sum().backward()
    optimizer.synchronize()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert_close(weight.detach(), torch.full_like(weight, -1))


@on_ranks(3)
def test_what_cannot_be_sharded_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="Adafactor cannot be sharded"):
        hvd.ShardedOptimizer(torch.optim.Adafactor(model.parameters()))
    optimizer = hvd.ShardedOptimizer(torch.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="is shard 0 of 2, but"):
        optimizer.load_state_dict(optimizer.state_dict() | {"shard": (0, 2)})
    with pytest.raises(ValueError, match="before it is sharded"):
        optimizer.add_param_group({"params": [torch.ones(1)]})
    model.double()
    with pytest.raises(ValueError, match="moved or cast"):
        optimizer.step()


@on_ranks(3, "2+1")
def test_outsiders_of_a_process_set_step_alone_and_groups_change_nothing():
    subset = hvd.add_process_set([0, 2])
    (model, inner), (alone, plain) = twins()
    groups = [list(model[0].parameters())]
    options = {"backward_passes_per_step": 2, "groups": groups, "process_set": subset}
    train(model, hvd.DistributedOptimizer(inner, **options), [hvd.rank()])
    train(alone, plain, [0, 2] if subset.included() else [1])
    assert_close(model.state_dict(), alone.state_dict())
    hvd.remove_process_set(subset)
    for bad in (0, [[1]], groups * 2):
        with pytest.raises(ValueError, match="groups must"):
            hvd.DistributedOptimizer(plain, groups=bad)


@on_ranks(3, "2+1")
def test_sparse_gradients_with_a_rank_that_has_none():
    for as_dense in (False, True):
        table = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(table.parameters(), 3), sparse_as_dense=as_dense
        )
        for ranks in ([0, 1, 2], [0, 1]):
            optimizer.zero_grad()
            if hvd.rank() in ranks:
                table(torch.tensor([hvd.rank(), 3])).sum().backward()
            optimizer.step()
            assert table.weight.grad.is_sparse
        assert_close(table.weight[:, 0], torch.tensor([-2.0, -2, -1, -5]))


@on_ranks(3)
def test_a_sparse_gradient_may_be_missing_from_the_first_step():
    table = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)
    sgd = torch.optim.SGD(table.parameters(), 3)
    optimizer = hvd.DistributedOptimizer(sgd, table.named_parameters())
    if hvd.rank():
        table(torch.tensor([hvd.rank()])).sum().backward()
    optimizer.step()
    assert_close(table.weight[:, 0], torch.tensor([0.0, -1, -1, 0]))


@on_ranks(3)
def test_shards_are_not_broadcast_and_a_skipped_step_leaves_no_trace():
    (model, inner), (alone, plain) = twins()
    optimizer = hvd.ShardedOptimizer(inner, model.named_parameters())
    hvd.broadcast_optimizer_state(optimizer, 0)
    for is_skipped in (True, False):
        for each in (model, alone):
            each.zero_grad()
            each(torch.full((1, 2, 3, 3), 1.0 - 2 * is_skipped).double()).sum().backward()
        for step in (optimizer.synchronize,) if is_skipped else (optimizer.step, plain.step):
            step()
    assert_close(model.state_dict(), alone.state_dict())
    with pytest.raises(ValueError, match="cannot be broadcast"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@on_ranks(3, "2+2")
def test_adasum_merges_the_steps():
    weight = nn.Parameter(torch.ones(hvd.size()))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.25), op=hvd.Adasum)
    for loss, expected in [(lambda: weight[hvd.rank()], 0.75), (weight.sum, 0.5)]:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        assert_close(weight.data, torch.full_like(weight, expected))
    with pytest.raises(AssertionError, match="Adasum"):
        optimizer.skip_synchronize()
