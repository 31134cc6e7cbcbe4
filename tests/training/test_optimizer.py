import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal.torch as hvd
from support.jobs import wait_until
from support.ranks import on_ranks

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "lbfgs": lambda parameters: torch.optim.LBFGS(
        parameters, max_iter=2, line_search_fn="strong_wolfe"
    ),
}


def make_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 200), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(200, 1)).double()


def make_batch(step):
    """The global batch, with one share per rank along dimension 0."""
    generator = torch.Generator().manual_seed(step)
    return torch.randn(hvd.size(), 4, 3, 6, 6, generator=generator, dtype=torch.float64)


def loss_of(forward, images):
    return (forward(images) - images.mean((1, 2, 3))[:, None]).square().mean()


def assert_same_weights(model, alone):
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-10)


def train_beside_one_process(model, forward=None, kind="sgd", steps=10, **options):
    alone = copy.deepcopy(model)
    plain = OPTIMIZERS[kind](alone.parameters())
    optimizer = hvd.DistributedOptimizer(
        OPTIMIZERS[kind](model.parameters()), model.named_parameters(), **options
    )

    def take_step(optimizer, forward, images):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(forward, images)
            loss.backward()
            return loss

        if kind == "lbfgs":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()

    for step in range(steps):
        batch = make_batch(step)
        take_step(optimizer, forward or model, batch[hvd.rank()])
        take_step(plain, alone, batch.flatten(0, 1))
    assert_same_weights(model, alone)


def distributed_sgd(model, **options):
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), **options)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(1, 2, 5, "2+1", "2+1 gloo-workers", "3 mpi")
def test_training_matches_one_process(kind):
    train_beside_one_process(make_model(), kind=kind)


@on_ranks(2)
def test_channels_last_and_predivision():
    model = make_model().to(memory_format=torch.channels_last)
    train_beside_one_process(model, gradient_predivide_factor=4.0)
    assert model[0].weight.grad.is_contiguous(memory_format=torch.channels_last)


def compiled(model):
    return torch.compile(model)


def checkpointed(model):
    return lambda x: checkpoint(model[2:], model[:2](x), use_reentrant=False)


def checkpointed_reentrantly(model):
    return lambda x: checkpoint(model[2:], model[:2](x), use_reentrant=True)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [compiled, checkpointed, checkpointed_reentrantly])
@on_ranks(2)
def test_compiled_and_checkpointed_training_matches_one_process(wrap):
    model = make_model()
    train_beside_one_process(model, wrap(model))


@torch.library.custom_op("shoal_tests::pause", mutates_args=())
def pause(tensor: torch.Tensor) -> torch.Tensor:
    during_backward.pop()()
    return tensor.clone()


@torch.library.custom_op("shoal_tests::pause_in_backward", mutates_args=())
def pause_in_backward(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


during_backward = []
pause.register_fake(torch.empty_like)
pause_in_backward.register_fake(torch.empty_like)
pause_in_backward.register_autograd(lambda _, gradient: pause(gradient))


class Pause(nn.Module):
    def forward(self, tensor):
        return pause_in_backward(tensor)


@pytest.mark.parametrize("wrap", [nn.Sequential, compiled, checkpointed, checkpointed_reentrantly])
@on_ranks(2)
def test_the_last_layer_is_reduced_before_backward_reaches_the_first(wrap):
    torch.manual_seed(0)
    # Large enough for torch.compile to give each layer a stage.
    model = nn.Sequential(nn.Linear(2600, 2600), Pause(), nn.Linear(2600, 2600))
    optimizer = distributed_sgd(model)

    expected = 1.5 * model[0](torch.ones(2600))[-1].item()

    def last_layer_is_reduced():
        gradient = model[2].weight.grad
        return gradient is not None and gradient[-1, -1].item() == pytest.approx(expected, 1e-3)

    during_backward.append(lambda: wait_until(last_layer_is_reduced, "the reduction", 20))
    (wrap(model)(torch.ones(1, 2600)).sum() * (hvd.rank() + 1)).backward()
    optimizer.step()
    assert not during_backward


@on_ranks(3)
def test_gradients_that_only_some_ranks_have_count_as_zeros_on_the_others():
    branches = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(4))
    optimizer = distributed_sgd(branches)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        branches[(hvd.rank() + step) % 4](torch.full((1,), 3.0)).sum().backward()
        optimizer.step()
        expected = [0 if (index - step) % 4 == 3 else 1 for index in range(4)]
        gradients = [branch.weight.grad for branch in branches]
        # Only a step that has not set them to None can find zeros from an earlier one.
        is_none = [value == 0 and step % 2 == 0 for value in expected]
        assert [each is None for each in gradients] == is_none
        assert [0 if each is None else each.item() for each in gradients] == expected


@on_ranks(2)
def test_passes_accumulate_up_to_their_limit():
    model = nn.Linear(1, 1, bias=False)
    optimizer = distributed_sgd(model, backward_passes_per_step=3)

    def backward(passes):
        optimizer.zero_grad()
        for _ in range(passes):
            model(torch.tensor([hvd.rank() + 1.0])).backward()

    for passes in (3, 2, 3):
        backward(passes)
        optimizer.step()
        assert model.weight.grad.item() == 1.5 * passes
    optimizer.set_backward_passes_per_step(1)
    with pytest.raises(AssertionError, match=r"more than backward_passes_per_step \(1\)"):
        backward(2)
    with pytest.raises(AssertionError, match="changed while it was being reduced"):
        optimizer.synchronize()
    backward(1)
    optimizer.zero_grad()
    with pytest.raises(AssertionError, match=r"zero_grad\(\) was called after backward"):
        optimizer.step()


@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_step_on_all():
    model, alone = make_model().float(), make_model().float()
    optimizer, scaler = distributed_sgd(model), torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, make_batch(step)[hvd.rank()].float())
        scaler.scale(loss * (torch.inf if (step, hvd.rank()) == (0, 1) else 1)).backward()
        optimizer.synchronize()
        scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[0].weight, alone[0].weight) == (step == 0)
    weights = hvd.allgather(model[0].weight.detach()[None])
    assert torch.equal(weights[0], weights[1])


@pytest.mark.parametrize("mistake", ["clip", "unscale"])
@on_ranks(2)
def test_touching_gradients_before_synchronize_states_the_fix(mistake):
    model = make_model().float()
    optimizer, scaler = distributed_sgd(model), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model, make_batch(0)[0].float())).backward()
    if mistake == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(AssertionError, match=r"call optimizer.synchronize\(\) first"):
        optimizer.step() if mistake == "clip" else scaler.step(optimizer)


@on_ranks(2)
def test_step_after_synchronize_warns_once():
    optimizer = distributed_sgd(nn.Linear(1, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            optimizer.synchronize()
            optimizer.step()
    assert len(caught) == 1
    assert "optimizer.step() called without optimizer.skip_synchronize()" in str(caught[0].message)


@on_ranks(2)
def test_the_wrapper_keeps_class_state_hooks_and_schedulers():
    model = nn.Linear(1, 1)
    adam = torch.optim.Adam(model.parameters(), 1.0)
    model(torch.ones(1)).backward()
    adam.step()
    schedule, steps = torch.optim.lr_scheduler.StepLR(adam, 1, 0.5), []
    adam.register_step_post_hook(lambda *_: steps.append(1))
    optimizer = hvd.DistributedOptimizer(adam, compression=hvd.Compression.fp16)
    assert (type(optimizer).__name__, isinstance(optimizer, torch.optim.Adam)) == ("Adam", True)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    model(torch.tensor([1.0001 + hvd.rank()])).backward()
    optimizer.step()
    schedule.step()
    assert model.weight.grad.item() == 1.5
    assert (optimizer.state[model.bias]["step"], optimizer.param_groups[0]["lr"]) == (2, 0.5)
    assert steps == [1]


@on_ranks(2)
def test_parameters_that_thaw_or_arrive_later_are_reduced():
    first, second = nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)
    optimizer = distributed_sgd(first)
    optimizer.step()
    assert first.weight.grad is None
    first.requires_grad_(True)
    optimizer.add_param_group({"params": second.parameters()})
    rank = torch.tensor([float(hvd.rank())])
    (first(rank) + second(rank)).backward()
    optimizer.step()
    assert first.weight.grad.item() == second.weight.grad.item() == 0.5


@on_ranks(2)
def test_optimizers_may_share_names_and_replace_each_other():
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    earlier = distributed_sgd(models[0])
    if hvd.rank() == 0:
        del earlier
        gc.collect()
    optimizers = [distributed_sgd(m, named_parameters=m.named_parameters()) for m in models]
    sum(model(torch.tensor([hvd.rank() + i + 0.0])) for i, model in enumerate(models)).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [model.weight.grad.item() for model in models] == [0.5, 1.5]


@on_ranks(1)
def test_bad_arguments():
    model = nn.Linear(1, 1)
    for options, message in [
        ({"named_parameters": model.parameters()}, "tuples"),
        ({"named_parameters": [("w", model.weight), ("w", model.bias)]}, "'w' twice"),
        ({"named_parameters": [("w", model.weight)]}, r"lacks .* shape \(1,\)"),
        ({"backward_passes_per_step": 0}, "above zero"),
        ({"gradient_predivide_factor": 2, "op": hvd.Sum}, "needs op=Average"),
    ]:
        with pytest.raises(ValueError, match=message):
            distributed_sgd(model, **options)
    with pytest.raises(ValueError, match="not distributed yet"):
        hvd.DistributedOptimizer(distributed_sgd(model))
