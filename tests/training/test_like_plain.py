"""What works with a plain optimizer in one process works with a distributed one."""

import copy
import functools
import io
import itertools
import pickle

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import softplus
from torch.testing import assert_close

import shoal.torch as hvd
from shoal.torch._optimizers import buckets
from support.ranks import on_ranks

ADAMW = functools.partial(optim.AdamW, lr=0.01, weight_decay=0.3)
KINDS = [
    ADAMW,
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    functools.partial(optim.NAdam, lr=0.01),
    functools.partial(optim.Rprop, lr=0.01),
]
WRAPS = [
    lambda inner, model, **options: hvd.DistributedOptimizer(
        inner, model.named_parameters(), **options
    ),
    lambda inner, model, **options: hvd.ShardedOptimizer(
        inner, model.named_parameters(), **options
    ),
    lambda inner, model, **options: hvd.DistributedGradientAllreduceOptimizer(
        inner, model, **options
    ),
]


def heads(count=3):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(3, 3) for _ in range(count)).double()


def batch(step, rank):
    return torch.randn(4, 3, generator=torch.manual_seed(10 * step + rank), dtype=torch.float64)


def backward(model, step, ranks, chosen=(0, 1, 2)):
    """`chosen` has each rank's head, or None."""
    for rank in ranks:
        if chosen[rank] is not None:
            (model[chosen[rank]](batch(step, rank)).square().mean() / len(ranks)).backward()


def take_step(model, optimizer, step, ranks, chosen=(0, 1, 2)):
    optimizer.zero_grad()
    backward(model, step, ranks, chosen)
    optimizer.step()


def own():
    return [hvd.rank()]


def everyone():
    return range(hvd.size())


def assert_same(model, alone):
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-10)


@on_ranks(3, "2+1", "2 gloo-workers")
def test_a_head_that_no_rank_uses_is_not_stepped():
    plan = [(0, 0, 0), (1, 0, None), (None,) * 3, (2, 2, 2), (0, 1, 2), (None, 1, 1), (0, 0, 0)]
    usual, buckets._BUCKET_BYTES = buckets._BUCKET_BYTES, 200
    for make, wrap in itertools.product(KINDS, WRAPS):
        model, alone = heads(), heads()
        optimizer, plain = wrap(make(model.parameters()), model), make(alone.parameters())
        for step, chosen in enumerate(plan):
            take_step(model, optimizer, step, own(), chosen)
            take_step(alone, plain, step, everyone(), chosen)
            if wrap is not WRAPS[1]:
                assert_close(*([p.grad for p in each.parameters()] for each in (model, alone)))
            elif make is ADAMW:
                whole = optimizer.consolidate_state_dict()
                assert_close(whole["state"], plain.state_dict()["state"])
                optimizer.load_state_dict(whole if step % 2 else optimizer.state_dict())
                hvd.elastic.TorchState(model, optimizer).restore()
        assert_same(model, alone)
    buckets._BUCKET_BYTES = usual


@on_ranks(3, "2+1")
def test_missing_gradients_with_each_option_and_with_a_rank_that_has_joined():
    pair = hvd.add_process_set([0, 2])
    for options in [
        {"compression": hvd.Compression.fp16, "backward_passes_per_step": 2, "groups": 2},
        {"sparse_as_dense": True},
        {"process_set": pair},
        {"op": hvd.Adasum},
    ]:
        model = heads().append(nn.Embedding(3, 3, sparse=True))
        before = copy.deepcopy(model)
        optimizer = WRAPS[0](ADAMW(model.parameters()), model, **options)
        for step in range(2):
            take_step(model, optimizer, step, own(), (0, 0, None))
        assert_same(model[1:], before[1:])
        assert not torch.equal(model[0].weight, before[0].weight)
    hvd.remove_process_set(pair)
    model, alone = heads(), heads()
    optimizer, plain = WRAPS[0](ADAMW(model.parameters()), model), ADAMW(alone.parameters())
    for step, chosen in enumerate([(0, 1, 2), (0, 1, None), (0, None, None)][: 3 - hvd.rank()]):
        take_step(model, optimizer, step, own(), chosen)
        take_step(alone, plain, step, everyone(), chosen)
    hvd.join()
    assert_same(model, alone)


@on_ranks(3)
def test_parameters_may_thaw_or_be_shared_between_backward_and_step():
    for is_used in (False, True):
        model, alone = heads(), heads()
        optimizers = WRAPS[0](ADAMW(model.parameters()), model), ADAMW(alone.parameters())
        for each, optimizer, ranks in zip(
            (model, alone), optimizers, (own(), everyone()), strict=True
        ):
            each[1:].requires_grad_(False)
            backward(each, 0, ranks, (0, 0, None))
            each.requires_grad_(True)
            backward(each, 1, ranks, (1 if is_used else None, None, None))
            optimizer.step()
        assert_same(model, alone)
    model, alone = heads(), heads()
    for each, wrap, ranks in [(model, WRAPS[0], own()), (alone, lambda o, _: o, everyone())]:
        tasks = [wrap(ADAMW([*each[0].parameters(), *h.parameters()]), each) for h in each[1:]]
        for step in range(4):
            tasks[step % 2].zero_grad()
            backward(each, step, ranks, (0, 0, None))
            backward(each, step, ranks, (1 + step % 2, None, None))
            tasks[step % 2].step()
    assert_same(model, alone)


def train_gan(wrap, ranks, clears_models, passes):
    """Rank 1's critic skips a layer, so the ranks do not begin the same reductions."""
    maker, critic = heads(1), heads(2)
    options = {"backward_passes_per_step": passes}
    optimizers = [
        wrap(ADAMW(maker.parameters()), maker),
        wrap(ADAMW(critic.parameters()), critic, **options),
    ]
    clear = (maker, critic) if clears_models else optimizers

    def score(data, rank):
        return critic[0](data if rank == 1 else critic[1](data))

    for step in range(3):
        clear[1].zero_grad()
        fakes = {rank: maker[0](batch(step, rank)) for rank in ranks}
        real = sum(softplus(-score(batch(9, rank), rank)).mean() for rank in ranks)
        fake = sum(softplus(score(fakes[rank].detach(), rank)).mean() for rank in ranks)
        for loss in (real, fake) if passes == 2 else (real + fake,):
            (loss / len(ranks)).backward()
        optimizers[1].step()
        clear[0].zero_grad()
        (sum(softplus(-score(fakes[r], r)).mean() for r in ranks) / len(ranks)).backward()
        optimizers[0].step()
    clear[1].zero_grad()
    optimizers[1].step()  # It has no gradient, and that is no mistake.
    return nn.ModuleList([maker, critic])


@on_ranks(3, "2+1")
def test_a_gan_trains():
    for wrap, *how in itertools.product(WRAPS, (False, True), (1, 2)):
        alone = train_gan(lambda inner, *_, **__: inner, everyone(), *how)
        assert_same(train_gan(wrap, own(), *how), alone)


@on_ranks(3)
def test_a_pass_may_be_dropped_on_all_ranks_but_not_on_some():
    for wrap, set_to_none in itertools.product(WRAPS, (True, False)):
        model, alone = heads(1), heads(1)
        optimizer, plain = wrap(ADAMW(model.parameters()), model), ADAMW(alone.parameters())
        for step in range(2):
            backward(model, 9, own(), (0, 0, 0))  # As for an adversarial example.
            optimizer.zero_grad(set_to_none)
            backward(model, step, own(), (0, 0, 0))
            optimizer.step()
            optimizer.zero_grad()
            take_step(alone, plain, step, everyone(), (0, 0, 0))
        assert_same(model, alone)
    backward(model, 0, own(), (0, 0, 0))
    optimizer.zero_grad() if hvd.rank() == 1 else optimizer.step()
    with pytest.raises(AssertionError, match="Skip a batch on all ranks or on none"):
        take_step(model, optimizer, 1, own(), (0, 0, 0))


@on_ranks(3)
def test_a_gan_trains_when_a_rank_has_no_micro_batch():
    def train(wrap, ranks):
        model = heads(2)
        optimizers = [wrap(ADAMW(each.parameters()), each) for each in model]
        for step, busy in enumerate([3, 2, 3]):
            for optimizer in optimizers if len(ranks) == 1 else ():
                optimizer._expect_micro_batches(int(hvd.rank() < busy), busy < 3)
            for optimizer in optimizers[::-1]:
                optimizer.zero_grad()
                for rank in set(ranks) & set(range(busy)):
                    made = model[0](batch(step, rank))
                    scores = model[1](made if optimizer is optimizers[0] else made.detach())
                    (scores.square().mean() / len(ranks)).backward()
                optimizer.step()
        optimizers[1].zero_grad()
        return model

    assert_same(train(WRAPS[0], own()), train(lambda inner, _: inner, everyone()))


@on_ranks(2)
def test_what_races_with_the_reduction_is_refused():
    model = heads(1)
    inner = ADAMW(model.parameters())
    optimizer = WRAPS[0](inner, model)
    backward(model, 0, own(), (0, 0))
    with pytest.raises(AssertionError, match="a plain AdamW is stepping on gradients"):
        inner.step()
    model[0].bias.grad = None
    with pytest.raises(AssertionError, match=r"bias.* was changed while it was being reduced"):
        optimizer.step()


class Lookahead(optim.Optimizer):
    """As many that wrap another, it skips `Optimizer.__init__`, and is pickled whole."""

    def __init__(self, parameters):
        self.inner, self.count = ADAMW(parameters), 0
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.defaults = self.inner.defaults

    def __getstate__(self):
        return {key: value for key, value in vars(self).items() if key != "step"}

    def __setstate__(self, state):
        vars(self).update(state)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None, scale=1):
        self.count += 1
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.grad *= scale * self.count
        return self.inner.step()


def through_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


DUPLICATES = [copy.deepcopy, through_torch, lambda value: pickle.loads(pickle.dumps(value))]


@on_ranks(3)
def test_copies_of_models_optimizers_and_schedulers_go_on_training_together():
    whole = hvd.add_process_set([0, 1])
    wraps = [*WRAPS, functools.partial(WRAPS[0], process_set=whole)]
    cases = [*itertools.product([ADAMW], wraps), (Lookahead, WRAPS[0])]
    for (make, wrap), duplicate in itertools.product(cases, DUPLICATES):
        ranks = everyone() if wrap in WRAPS else whole.ranks if whole.included() else own()
        model, alone = heads(), heads()
        inner, plain = make(model.parameters()), make(alone.parameters())
        early = duplicate is through_torch and optim.lr_scheduler.StepLR(inner, 1, 0.5)
        optimizer = wrap(inner, model)
        schedule = early or optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        plain_schedule = optim.lr_scheduler.StepLR(plain, 1, 0.5)
        for step in range(4):
            if step == 2:
                if hvd.rank() == 0:
                    duplicate(optimizer)  # One rank alone may.
                model, optimizer, schedule = duplicate((model, optimizer, schedule))
                if make is ADAMW:
                    optimizer.load_state_dict(optimizer.state_dict())
            take_step(model, optimizer, step, own(), (0, step % 2, 2))
            take_step(alone, plain, step, ranks, (0, step % 2, 2))
            schedule.step()
            plain_schedule.step()
        assert isinstance(optimizer, type(plain))
        assert_same(model, alone)
    hvd.remove_process_set(whole)


@on_ranks(3)
def test_a_loaded_optimizer_may_be_wrapped_again_but_a_shard_fits_only_its_rank():
    model, alone = heads(), heads()
    optimizer, plain = WRAPS[0](Lookahead(model.parameters()), model), Lookahead(alone.parameters())
    for step in range(3):
        model, optimizer = hvd.broadcast_object((model, optimizer)) if step else (model, optimizer)
        model, optimizer = through_torch((model, optimizer))
        optimizer = WRAPS[0](optimizer, model)
        for each, stepper, ranks in [(model, optimizer, own()), (alone, plain, everyone())]:
            stepper.zero_grad()
            backward(each, step, ranks)
            stepper.step(None, 3)
    assert_same(model, alone)
    shards = hvd.allgather_object(WRAPS[1](ADAMW(model.parameters()), model))
    with pytest.raises(ValueError, match="save consolidate_state_dict"):
        shards[hvd.rank() - 1].step()
    plain._hooks = []
    with pytest.raises(ValueError, match="both it and Shoal keep an attribute named _hooks"):
        hvd.DistributedOptimizer(plain)


def test_outside_a_job_a_saved_optimizer_steps_alone(jobs):
    source = """
        import pickle, torch, shoal.torch as hvd
        hvd.init()
        model = torch.nn.Linear(1, 1, bias=False)
        wraps = hvd.DistributedOptimizer, lambda sgd: hvd.DistributedWinPutOptimizer(sgd, model)
        saved = [pickle.dumps((model, w(torch.optim.SGD(model.parameters(), 1)))) for w in wraps]
        hvd.shutdown()
        for twin, optimizer in map(pickle.loads, saved):
            optimizer.zero_grad()
            twin(torch.ones(1)).backward()
            optimizer.step()
            print(round((model.weight - twin.weight).item(), 3))
    """
    assert jobs.start("python", jobs.script(source)).succeed().stdout == "1.0\n1.0\n"
