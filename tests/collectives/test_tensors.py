"""Every kind of torch tensor."""

import math

import psutil
import pytest
import torch

import shoal.torch as hvd
from support.ranks import on_ranks
from support.tensors import assert_same_bits, random_tensor, raw_bytes

ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
QUANTIZED = sorted((dtype for dtype in ALL_DTYPES if str(dtype).startswith("torch.q")), key=str)
PLAIN = sorted(ALL_DTYPES.difference(QUANTIZED), key=str)


@on_ranks(3, "2+1", "2+1 gloo-workers")
def test_every_dtype_moves_exactly():
    def patterned(rank, dtype):
        values = (torch.arange(6 * dtype.itemsize) + rank) % (2 if dtype == torch.bool else 100)
        return values.to(torch.uint8).view(dtype).view(3, 2)

    for dtype in PLAIN:
        everyone = [patterned(rank, dtype) for rank in range(hvd.size())]
        ours = patterned(hvd.rank(), dtype)
        gathered = hvd.allgather(ours)
        assert (gathered.dtype, gathered.shape) == (dtype, (9, 2))
        assert torch.equal(raw_bytes(gathered), torch.cat([raw_bytes(t) for t in everyone])), dtype
        assert_same_bits(hvd.broadcast(ours, 1), everyone[1], dtype)
        assert hvd.broadcast_(ours.t(), 2).shape == (2, 3)
        assert_same_bits(ours, everyone[2], dtype)


@on_ranks(3, "2+1", "2+1 gloo-workers")
def test_8_bit_floats_and_complex_numbers_reduce():
    for dtype in [dtype for dtype in PLAIN if "float8" in str(dtype)]:
        inputs = [random_tensor(rank, (50,), torch.float32).abs().to(dtype) for rank in range(3)]
        total = inputs[0].float() + inputs[1].float() + inputs[2].float()
        assert_same_bits(hvd.allreduce(inputs[hvd.rank()], op=hvd.Sum), total.to(dtype), dtype)
    for dtype in (torch.complex32, torch.complex64, torch.complex128):
        ours = torch.tensor([1 + 1j * hvd.rank(), 2j]).to(dtype)
        assert hvd.allreduce(ours).to(torch.complex64).tolist() == [1 + 1j, 2j]
        assert hvd.allreduce(ours, op=hvd.Product).to(torch.complex64).tolist() == [-1 + 3j, -8j]
        with pytest.raises(ValueError, match="complex numbers have no Min or Max"):
            hvd.allreduce(ours, op=hvd.Max)
    with pytest.raises(ValueError, match="torch has no arithmetic"):
        hvd.allreduce(torch.empty(2, dtype=torch.bits8))


@on_ranks(2)
def test_quantized_tensors_need_the_same_scale():
    for dtype in QUANTIZED:
        ours = torch.quantize_per_tensor(torch.full((4,), 0.5 + hvd.rank()), 0.5, 0, dtype)
        assert hvd.allreduce(ours).dequantize().tolist() == [1] * 4, dtype
        assert hvd.allgather(ours).dequantize().tolist() == [0.5] * 4 + [1.5] * 4, dtype
        hvd.broadcast_(ours, 1)
        assert (ours.dtype, ours.dequantize().tolist()) == (dtype, [1.5] * 4)
    with pytest.raises(hvd.MismatchError, match=r"scale 1\.0.*scale 2\.0"):
        hvd.broadcast_(torch.quantize_per_tensor(torch.ones(2), 1 + hvd.rank(), 0, torch.qint8), 0)


@on_ranks(3, "2+1")
def test_known_answers():
    def reduce(values, dtype, **how):
        return hvd.allreduce(torch.tensor(values[hvd.rank()], dtype=dtype), **how).tolist()

    assert reduce([[-3, 100], [-3, 100], [-2, 101]], torch.int8) == [-2, 100]
    assert reduce([2**62 + 1, 2, 4], torch.int64, op=hvd.Sum) == 2**62 + 7
    assert reduce([2**64 - 1, 2**63, 5], torch.uint64, op=hvd.Max) == 2**64 - 1
    assert reduce([[0, 1, 1], [0, 0, 1], [0, 1, 1]], torch.bool, op=hvd.Sum) == [False, True, True]
    assert reduce([[0, 1, 1], [0, 0, 1], [0, 1, 1]], torch.bool) == [False, False, True]
    # Half-precision partial sums would overflow, or lose the small terms.
    assert reduce([60000, 60000, 60000], torch.float16) == 60000
    if hvd.machine_size() == 1:
        assert reduce([256, 1, 1], torch.bfloat16, op=hvd.Sum) == 258
    for op in (hvd.Min, hvd.Max):
        nans = [[math.nan, 1, 1], [1, math.nan, 1], [1, 1, math.nan]]
        assert all(map(math.isnan, reduce(nans, torch.float32, op=op)))


@on_ranks(2, "2 gloo-workers")
def test_layouts_are_kept_and_may_differ_between_ranks():
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    ours = values.to(memory_format=torch.channels_last) if hvd.rank() else values.clone()
    result = hvd.allreduce(ours, op=hvd.Sum)
    assert result.stride() == ours.stride()
    assert torch.equal(result, 2 * values)
    assert torch.equal(ours, values)
    assert hvd.allreduce_(ours, op=hvd.Sum) is ours
    assert torch.equal(ours, 2 * values)

    whole = torch.ones(3, 3)
    hvd.allreduce_(whole[:, 1], op=hvd.Sum)
    assert whole.tolist() == [[1, 2, 1]] * 3
    assert hvd.allreduce(torch.ones(1).expand(2, 2), op=hvd.Sum).tolist() == [[2, 2]] * 2


@on_ranks(2, "2 gloo-workers")
def test_pending_conjugation_and_negation_are_applied():
    number = torch.tensor(1 + 2j)
    assert hvd.allreduce(number.conj()).item() == 1 - 2j
    assert hvd.allreduce(number.conj().imag).item() == -2
    view = torch.tensor([1 + 2j]).conj() if hvd.rank() else torch.tensor([3 + 4j])
    assert hvd.broadcast_(view, 0).tolist() == [3 + 4j]


@on_ranks(2, "2 gloo-workers")
def test_parameters_subclasses_and_inference_tensors():
    class Tagged(torch.Tensor):
        pass

    parameter = torch.nn.Parameter(torch.full((2, 2), float(hvd.rank())))
    assert hvd.broadcast_(parameter, 1).tolist() == [[1, 1]] * 2
    assert hvd.allreduce_(torch.ones(2).as_subclass(Tagged), op=hvd.Sum).tolist() == [2, 2]
    with torch.inference_mode():
        assert hvd.allreduce_(torch.ones(2, 2).t(), op=hvd.Sum).tolist() == [[2, 2]] * 2


@on_ranks(1)
def test_what_cannot_be_sent_is_refused_with_the_cause():
    refused = [
        ([1.0], TypeError, "not list"),
        (torch.eye(2).to_sparse(), ValueError, "sparse"),
        (torch.eye(2).to_sparse_csr(), ValueError, "sparse"),
        (torch.ones(2, device="meta"), ValueError, "no data"),
        (torch.nn.LazyLinear(2).weight, ValueError, "no data"),
    ]
    for tensor, error, cause in refused:
        for collective in (hvd.allreduce, hvd.allgather, lambda each: hvd.broadcast_(each, 0)):
            with pytest.raises(error, match=cause):
                collective(tensor)


@pytest.mark.slow
@on_ranks(2, "1+1")
def test_a_tensor_above_2_gib():
    count = 2**31 + 4099
    probes = torch.tensor([0, 2**31 - 1, 2**31, count - 1])
    tensor = torch.full((count,), 1 + hvd.rank(), dtype=torch.uint8)
    tensor[probes] = torch.tensor([10, 20, 30, 40], dtype=torch.uint8)
    shared_before = psutil.Process().memory_info().shared

    hvd.allreduce_(tensor, op=hvd.Sum)
    assert tensor[probes].tolist() == [20, 40, 60, 80]
    tensor[probes] = 3
    assert [int(extreme) for extreme in tensor.aminmax()] == [3, 3]

    tensor[probes] = 7 + hvd.rank()
    assert hvd.broadcast_(tensor, 1)[probes].tolist() == [8] * 4
    gathered = hvd.allgather(tensor if hvd.rank() else tensor[:1])
    assert len(gathered) == count + 1
    assert gathered[probes + 1].tolist() == [8] * 4
    # Everything streamed through buffers that were there already.
    assert psutil.Process().memory_info().shared - shared_before < 32 << 20
