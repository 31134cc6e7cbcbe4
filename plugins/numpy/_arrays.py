"""How NumPy arrays reach the core, which reads them through the buffer protocol."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._collectives.framework import BFLOAT16, Staged, frameworks
from shoal.runtime import _core

Array = NDArray[Any]

_NATIVE = frozenset(np.dtype(code) for code in "?bhiqBHIQefdFD")
_DIRECT = _NATIVE | {BFLOAT16}


class Arrays:
    def is_direct(self, tensor: Array) -> bool:
        return type(tensor) is np.ndarray and tensor.dtype in _DIRECT and tensor.flags.carray

    def stage(self, tensor: Array, reducing: bool) -> Staged[Array]:
        data = np.array(tensor, order="C")
        dtype = data.dtype
        if dtype.hasobject:
            raise ValueError(
                f"cannot send {type(tensor).__name__} data of dtype {dtype}; "
                "use broadcast_object or allgather_object"
            )
        native = dtype.newbyteorder("=")
        if native in _NATIVE:
            data = data.astype(native, copy=False)
            return Staged(data, None, lambda result: result.astype(dtype, copy=False))
        if dtype.name == "bfloat16":  # That of ml_dtypes.
            return Staged(data.view(BFLOAT16), None, lambda result: result.view(dtype))
        if reducing:
            raise ValueError(f"allreduce does not support dtype {dtype}")
        # Each element becomes a last dimension of bytes. A scalar keeps a row of its own.
        raw = np.atleast_1d(data)[..., np.newaxis].view(np.uint8)
        return Staged(raw, str(dtype), lambda result: result.view(dtype)[..., 0])

    def for_engine(self, tensor: Array, devices: frozenset[str]) -> Any:
        if "cpu" not in devices:
            return None
        import torch

        array = np.asarray(tensor)
        native = array.dtype.newbyteorder("=")
        if native not in _NATIVE:
            return None
        # By its size and kind, since torch does not know every C name for an integer.
        return torch.from_numpy(np.require(array, native, ["C", "A", "W"]).view(native.str))

    def from_engine(self, result: Any, like: Array) -> Array:
        return np.asarray(result.numpy(), np.asarray(like).dtype)

    def empty_like(self, tensor: Array) -> Array:
        return np.empty(tensor.shape, tensor.dtype)

    def writer(self, tensor: Array, in_place: bool) -> Callable[[Array], Array]:
        shape, dtype = np.shape(tensor), np.asarray(tensor).dtype
        if not in_place:
            return lambda result: result.reshape(shape).astype(dtype, copy=False)
        if not isinstance(tensor, np.ndarray) or not tensor.flags.writeable:
            raise ValueError("an in-place collective needs a writable array")

        def write(result: Array) -> Array:
            np.copyto(tensor, result.reshape(shape))
            return tensor

        return write

    def wrap(self, gathered: _core.Gathered, like: Array) -> Array:
        return np.ndarray((gathered.rows, *like.shape[1:]), like.dtype, memoryview(gathered))

    def flat(self, tensor: Array) -> Array:
        return tensor.reshape(-1)

    def dot(self, first: Array, second: Array) -> float:
        return float(first.astype(np.float64) @ second.astype(np.float64))

    def counts(self, values: list[int]) -> Array:
        return np.array(values, np.int32)

    def storage(self, tensor: Array) -> None:
        return None

    def move(self, tensor: Array, memory: memoryview) -> None:
        raise TypeError("an array cannot move")


frameworks.append((object, Arrays()))
