"""SyncBatchNorm beside BatchNorm on the joined batch."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shoal.torch as hvd
from support.ranks import on_ranks

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs 3 GPUs")
    ),
]


@pytest.mark.parametrize("device", DEVICES)
@on_ranks(3, "2+1")
def test_outputs_gradients_and_statistics_match(device):
    device = torch.device(device, hvd.rank()) if device == "cuda" else device
    options = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
    shapes = [((), torch.contiguous_format), ((3, 2), torch.channels_last)]
    for chosen, (space, layout), counts in itertools.product(
        options, shapes, ([2, 2, 2], [1, 0, 4])
    ):
        torch.manual_seed(0)
        plain = (nn.BatchNorm2d if space else nn.BatchNorm1d)(4, **chosen).to(device, torch.float64)
        for parameter in plain.parameters():
            nn.init.normal_(parameter)
        synced = hvd.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(copy.deepcopy(plain)))[0]
        assert isinstance(synced, hvd.SyncBatchNorm)
        for _ in range(2):
            whole, weights = (
                100 + torch.randn(2, sum(counts), 4, *space).to(device).double()
            ).unbind()
            share = whole.split(counts)[hvd.rank()].clone(memory_format=layout).requires_grad_()
            expected, output = plain(whole.requires_grad_()), synced(share)
            expected.backward(weights)
            output.backward(weights.split(counts)[hvd.rank()])
            assert_close(output, expected.split(counts)[hvd.rank()])
            assert_close(share.grad, whole.grad.split(counts)[hvd.rank()])
            assert output.is_contiguous(memory_format=layout)
        for ours, theirs in zip(synced.parameters(), plain.parameters(), strict=True):
            assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)
        assert_close(synced.state_dict(), plain.state_dict())
        assert_close(synced.eval()(whole), plain.eval()(whole))


@on_ranks(3)
def test_autocast_and_bad_batches():
    model = nn.Sequential(nn.Linear(3, 4), hvd.SyncBatchNorm(4))
    with torch.autocast("cpu", torch.bfloat16):
        output = model(torch.randn(5, 3))
    output.square().sum().backward()
    assert output.dtype == torch.bfloat16
    assert hvd.allreduce(output.detach().float().mean(0)).abs().max() < 0.02
    with pytest.raises(ValueError, match="with 4 channels"):
        model[1](torch.ones(4))
    with pytest.raises(ValueError, match="more than one value"):
        model[1](torch.ones(int(hvd.rank() == 0), 4))
