import copy

import pytest
import torch
from torch import nn

import shoal.torch as hvd
from support.ranks import on_ranks


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    model.register_buffer("mask", torch.rand(9) > 0.5)
    model.register_buffer("table", torch.rand(9, dtype=torch.bfloat16))
    model(torch.randn(2, 3, 4, 4)).square().sum().backward()
    return model.to(memory_format=torch.channels_last)


@on_ranks(3)
def test_parameters_in_every_form():
    expected = make_model(2)
    model = make_model(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=2)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    for form in (nn.Module.parameters, nn.Module.named_parameters, lambda m: [*m.parameters()]):
        model = make_model(hvd.rank())
        hvd.broadcast_parameters(form(model), 2)
        assert torch.equal(model[0].weight, expected[0].weight)


@on_ranks(2)
def test_bad_parameters():
    for params, message in [
        (nn.Linear(1, 1), "not Linear"),
        (torch.ones(2), "not Tensor"),
        ({"extra": {}}, r"params\['extra'\] is a dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.broadcast_parameters(params, 0)
    with pytest.raises(hvd.MismatchError, match='broadcast "bias"'):
        hvd.broadcast_parameters(nn.Linear(1, 1 + hvd.rank()).state_dict(), 0)
    hvd.broadcast_parameters(nn.Linear(1, 1).state_dict(), 0)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "ASGD"])
@pytest.mark.parametrize("stepped", [(1,), (0,), ()])
@on_ranks(2)
def test_optimizer_state_is_copied_exactly_whoever_has_stepped(kind, stepped):
    def prepare(rank):
        model = make_model(rank)
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.1 + rank, weight_decay=0.5)
        if rank in stepped:
            optimizer.step()
        return model, optimizer

    model, optimizer = prepare(hvd.rank())
    weights = copy.deepcopy(model.state_dict())
    hvd.broadcast_optimizer_state(hvd.DistributedOptimizer(optimizer), root_rank=1)
    ours, expected = optimizer.state_dict(), prepare(1)[1].state_dict()
    assert ours["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(ours["state"], expected["state"], rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@on_ranks(2)
def test_optimizers_that_cannot_be_matched():
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(nn.Linear(1, 1).parameters()), 0)
    uneven = torch.optim.SGD(nn.Linear(1, 1, bias=hvd.rank() == 1).parameters())
    with pytest.raises(hvd.MismatchError, match=r"\[1\] parameters on rank 0 but \[2\] on rank 1"):
        hvd.broadcast_optimizer_state(uneven, 0)


@on_ranks(1, 2)
def test_a_fresh_optimizers_zero_gradients_do_not_count_in_a_step():
    for wrap in (hvd.DistributedOptimizer, lambda plain: plain):
        model = nn.ModuleList([nn.Embedding(3, 1, sparse=True), nn.Linear(1, 1), nn.Linear(1, 1)])
        model[1].bias.requires_grad_(False)
        optimizers = [
            wrap(torch.optim.SparseAdam(model[0].parameters())),
            wrap(torch.optim.AdamW(model[1:].parameters())),
        ]
        for optimizer in optimizers:
            hvd.broadcast_optimizer_state(optimizer, 0, model)
        assert model[0].weight.grad.is_sparse
        for each in model.parameters():
            assert not each.grad.any() if each.requires_grad else each.grad is None
        before = copy.deepcopy(model.state_dict())
        model[1](model[0](torch.tensor([1]))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        moved = [name for name, each in model.state_dict().items() if not each.equal(before[name])]
        assert moved == ["0.weight", "1.weight"]
