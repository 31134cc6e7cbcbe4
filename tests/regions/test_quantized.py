"""The codecs, and gradients that are reduced with them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn
from torch.testing import assert_close

import shoal.torch as hvd
from regions.reference import quantized
from shoal._collectives.codecs import Codec
from support.ranks import on_ranks


def round_trip(codec, values, residual=None):
    codec.decode(codec.encode(values, residual), decoded := np.empty_like(values))
    return decoded


@given(st.sampled_from([4, 8]), arrays(np.float32, st.integers(0, 300)))
def test_a_value_is_within_half_a_step_or_its_block_is_not_finite(bits, values):
    residual = np.zeros_like(values)
    decoded = round_trip(Codec(bits), values, residual)
    for at in range(0, len(values), 128):
        block, found, rest = (
            each[at : at + 128].astype(float) for each in (values, decoded, residual)
        )
        if not np.isfinite(block).all():
            assert np.isnan(found).all()
            assert not rest.any()
        elif (largest := abs(block).max()) < 3e38:
            assert abs(block - found).max() <= max(0.5001 * largest / (2 ** (bits - 1) - 1), 1e-36)
            assert abs(block - found - rest).max() <= 1e-6 * largest


@pytest.mark.parametrize(("bits", "size"), [(4, 68), (8, 132)])
def test_the_codes_are_the_nearest(bits, size):
    values = torch.randn(1280, generator=torch.manual_seed(0))
    assert Codec(bits).size(1280) == 10 * size
    assert_close(torch.from_numpy(round_trip(Codec(bits), values.numpy())), quantized(values, bits))


def test_the_core_refuses_memory_of_the_wrong_size():
    with pytest.raises(ValueError, match="do not fit"):
        Codec(4).decode(np.zeros(68, np.uint8), np.zeros(129, np.float32))
    with pytest.raises(ValueError, match="residual does not fit"):
        Codec(4).encode(np.zeros(9, np.float32), np.zeros(8, np.float32))


def gradient_of(rank, shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.mark.parametrize("bits", [8, 4])
@on_ranks("2+1", "1+1+1")
def test_all_get_the_same_mean_and_its_errors_do_not_add_up(bits):
    kinds = [((600_001,), torch.float32), ((70, 71), torch.bfloat16), ((9,), torch.float32)]
    weights = [nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape, dtype in kinds]
    compression = getattr(hvd.Compression, f"int{bits}")
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 0), compression=compression)
    means = [sum(gradient_of(r, *each).float() for r in range(3)) / 3 for each in kinds]
    totals, errors = [torch.zeros_like(each) for each in means], []
    for count in range(1, 17):
        optimizer.zero_grad()
        for weight, kind in zip(weights, kinds, strict=True):
            (weight * gradient_of(hvd.rank(), *kind)).sum().backward()
        optimizer.step()
        for total, weight in zip(totals, weights, strict=True):
            total += weight.grad
        errors.append(
            [(t / count - m).norm() / m.norm() for t, m in zip(totals, means, strict=True)]
        )
    assert all(each.equal(totals[0]) for each in hvd.allgather(totals[0][None]))
    step = 0.01 if bits == 8 else 0.18
    assert step / 3 < errors[0][0] < step
    assert errors[-1][0] < errors[0][0] / 10
    assert errors[-1][1] < step / 2
    assert errors[0][2] < 1e-6  # Too small to be worth it.


@on_ranks(3)
def test_within_a_node_nothing_is_quantized():
    weight = nn.Parameter(torch.zeros(9000))
    plain = torch.optim.SGD([weight], 1)
    optimizer = hvd.DistributedOptimizer(plain, compression=hvd.Compression.int4, op=hvd.Sum)
    (weight * gradient_of(hvd.rank(), 9000, torch.float32)).sum().backward()
    optimizer.step()
    assert_close(-weight.detach(), sum(gradient_of(r, 9000, torch.float32) for r in range(3)))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@on_ranks("2+1", "1+1+1")
def test_an_overflow_on_one_rank_reaches_every_scaler_and_leaves_no_trace(bad):
    weight, scaler = nn.Parameter(torch.zeros(9000)), torch.amp.GradScaler("cpu")
    plain = torch.optim.SGD([weight], 1)
    optimizer = hvd.DistributedOptimizer(plain, compression=hvd.Compression.int4)
    for step in range(3):
        gradient = torch.ones(9000)
        gradient[8999] = bad if (step, hvd.rank()) == (1, 1) else 1
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    assert_close(weight.detach(), torch.full([9000], -2.0))


@on_ranks("2+1")
def test_wrong_use_is_named():
    plain, int8 = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1), hvd.Compression.int8
    with pytest.raises(ValueError, match="int8 needs op=Average or Sum"):
        hvd.DistributedOptimizer(plain, compression=int8, op=hvd.Adasum)
    with pytest.raises(ValueError, match="int8 is only for"):
        hvd.allreduce(torch.ones(1), compression=int8)
    with pytest.raises(TypeError, match=r"must be Compression\.int8 or int4"):
        hvd.compression_hook(None, None)
