"""How torch tensors reach the core, which reads them through DLPack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal._collectives.collectives import Collectives
from shoal._collectives.framework import Staged, Storage, dtype_name, frameworks
from shoal.runtime import _core
from shoal.runtime.devices import copies
from shoal.torch import _internals

_COMPLEX = frozenset({torch.complex64, torch.complex128})
_REAL = frozenset(
    {torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
_BITS_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Tensors:
    def is_direct(self, tensor: Tensor) -> bool:
        if type(tensor) not in _PLAIN_TYPES:
            return False
        # Negation and conjugation can be pending as flags, which DLPack does not carry.
        return (
            _core.is_plain_and_real(tensor)
            or (
                (tensor.dtype in _REAL or (tensor.dtype in _COMPLEX and not tensor.is_conj()))
                and tensor.is_cpu
                and tensor.layout is torch.strided
                and tensor.is_contiguous()
                and (_internals.EXPORTS_ANY_TENSOR or not tensor.requires_grad)
            )
        ) and not tensor.is_neg()

    def stage(self, tensor: Tensor, reducing: bool) -> Staged[Tensor]:
        _require_dense(tensor)
        dtype, device = tensor.dtype, tensor.device
        tensor = tensor.detach().as_subclass(Tensor)
        if dtype in _REAL or dtype in _COMPLEX:
            return Staged(_host_copy(tensor, dtype), None, lambda result: result.to(device))
        if tensor.is_quantized:
            return _stage_quantized(tensor)
        alias = dtype_name(tensor)
        if not reducing:
            bits = _BITS_OF_SIZE[dtype.itemsize]
            data = _host_copy(tensor.resolve_conj().view(bits), bits)
            return Staged(data, alias, lambda result: result.to(device).view(dtype))
        if dtype.is_complex or alias.startswith("float8"):
            data = _host_copy(tensor, torch.complex64 if dtype.is_complex else torch.float32)
            return Staged(data, alias, lambda result: result.to(device, dtype))
        raise ValueError(f"allreduce does not support {dtype}, for which torch has no arithmetic")

    def for_engine(self, tensor: Tensor, devices: frozenset[str]) -> Tensor | None:
        _require_dense(tensor)
        if tensor.device.type not in devices:
            return None
        return tensor.detach().as_subclass(Tensor)

    def from_engine(self, result: Tensor, like: Tensor) -> Tensor:
        return result

    def empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor)

    def writer(self, tensor: Tensor, in_place: bool) -> Callable[[Tensor], Tensor]:
        def write(result: Tensor) -> Tensor:
            if not in_place and (tensor.is_contiguous() or tensor.is_quantized):
                return result
            # Through `data`, as the core's own writes also leave the version counter alone.
            target = tensor if in_place else torch.empty_like(tensor)
            if result.dtype in (torch.quint4x2, torch.quint2x4):  # torch can neither copy nor view.
                target.data = result
            elif result.dtype in _REAL or result.is_complex() or result.is_quantized:
                target.data.copy_(result)
            else:  # torch cannot copy some of the packed dtypes.
                bits = _BITS_OF_SIZE[result.dtype.itemsize]
                target.data.view(bits).copy_(result.view(bits))
            return target

        return write

    def wrap(self, gathered: _core.Gathered, like: Tensor) -> Tensor:
        shape = (gathered.rows, *like.shape[1:])
        if len(gathered) == 0:
            return like.new_empty(shape)
        if len(shape) == 1:
            return torch.frombuffer(gathered, dtype=like.dtype)
        # Detached, because autograd restricts what may be done to a view.
        return torch.frombuffer(gathered, dtype=like.dtype).view(shape).detach()

    def flat(self, tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)

    def dot(self, first: Tensor, second: Tensor) -> float:
        return float(first.double() @ second.double())

    def counts(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    def storage(self, tensor: Tensor) -> Storage:
        storage = tensor.untyped_storage()
        # One that cannot be resized is borrowed, or has been lent to NumPy.
        is_own = storage.resizable() and not storage.is_shared() and not tensor.is_pinned()
        return Storage(storage.data_ptr(), storage.nbytes(), _internals.CAN_SWAP_MEMORY and is_own)

    def move(self, tensor: Tensor, memory: memoryview) -> None:
        new: Any = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        new.copy_(tensor.untyped_storage())
        _internals.swap_memory(new, tensor.untyped_storage())


def _require_dense(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError("sparse and nested tensors are not supported; make the tensor dense first")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise ValueError("the tensor has no data yet: it is on the meta device, or lazy")
    if _internals.is_wrapper_subclass(tensor):
        raise ValueError(f"a {type(tensor).__name__} only wraps its data; pass a plain tensor")


def _host_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_cuda:
        return copies.to_pinned(tensor, dtype)
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor)


def _stage_quantized(tensor: Tensor) -> Staged[Tensor]:
    if tensor.qscheme() != torch.per_tensor_affine:
        raise ValueError("a tensor quantized per channel is not supported; use broadcast_object")
    scale, zero = tensor.q_scale(), tensor.q_zero_point()
    dtype, device = tensor.dtype, tensor.device
    return Staged(
        _host_copy(tensor.dequantize(), torch.float32),
        f"{dtype_name(tensor)} (scale {scale!r}, zero {zero})",
        lambda result: torch.quantize_per_tensor(result.to(device), scale, zero, dtype),
    )


collectives = Collectives(Tensors())
frameworks.insert(0, (Tensor, Tensors()))
