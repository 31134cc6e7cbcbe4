"""Inputs that every rank can derive, and what one process makes of them."""

import functools
import itertools

import torch

import shoal.torch as hvd

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMBINE = {
    hvd.Average: torch.add,
    hvd.Sum: torch.add,
    hvd.Min: torch.minimum,
    hvd.Max: torch.maximum,
    hvd.Product: torch.mul,
}


def random_tensor(seed, shape, dtype):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return torch.randn(shape, generator=generator, dtype=wide).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (-100 if dtype.is_signed else 0, 100)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def reference_allreduce(inputs, op, prescale=1.0, postscale=1.0, nodes=None):
    """`nodes` has each rank's node. A node's partial result is rounded to the tensor's dtype."""
    dtype = inputs[0].dtype
    divisor = len(inputs) if op == hvd.Average else 1
    if dtype.is_floating_point:
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        if nodes and len(set(nodes)) > 1:
            is_half_average = (dtype, op) == (torch.float16, hvd.Average)
            headroom = 1 << (len(inputs) - 1).bit_length() if is_half_average else 1
            plain = hvd.Sum if op == hvd.Average else op
            partials = [
                reference_allreduce([each for _, each in group], plain, prescale, 1 / headroom)
                for _, group in itertools.groupby(zip(nodes, inputs, strict=True), lambda x: x[0])
            ]
            total = reference_allreduce(partials, plain).to(wide)
            return (total * (postscale * headroom / divisor)).to(dtype)
        total = functools.reduce(COMBINE[op], [each.to(wide) * prescale for each in inputs])
        return (total * (postscale / divisor)).to(dtype)
    scaled = [(each.double() * prescale).long() for each in inputs]
    return (functools.reduce(COMBINE[op], scaled).double() * postscale / divisor).long().to(dtype)


def raw_bytes(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    return dense.as_strided(dense.shape, (1,)).view(torch.uint8)


def assert_same_bits(actual, expected, note=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    assert torch.equal(raw_bytes(actual), raw_bytes(expected)), f"{note}\n{actual}\n{expected}"
