"""Tensors as commits see them. NumPy's arrays are taken as tensors on the same memory."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal._collectives.framework import BFLOAT16
from shoal._elastic.arrays import Arrays, Generator, Origin
from shoal.runtime.devices import copies, gpus
from shoal.torch._internals import version_of
from shoal.torch.elastic import _shards

# The names in a safetensors header.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
DTYPES = {code: dtype for dtype, code in CODES.items()}


class _Tensors(Arrays):
    types = (Tensor, np.ndarray, _shards.FlatShard)
    make_blank = staticmethod(_shards.make_blank)
    take_apart = staticmethod(_shards.take_apart)

    def plain(self, value: Any) -> Tensor | None:
        if type(value) is Tensor:
            if value.is_cuda:
                gpus.note_use(value.device)
            is_plain = value.dtype in CODES and value.layout is torch.strided and not value.is_meta
            return value.detach() if is_plain and not value.is_nested else None
        if (array := super().plain(value)) is None:
            return None
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def code(self, array: Tensor) -> str:
        if array.dtype not in CODES:
            raise TypeError(f"shards of {array.dtype} are not supported")
        return CODES[array.dtype]

    def identity(self, array: Tensor) -> object:
        return array.data_ptr(), array.dtype, array.shape, array.stride()

    def version(self, array: Tensor) -> object:
        """A tensor over a NumPy array has no counter that lasts."""
        has_counter = array.untyped_storage().resizable()
        return (array.data_ptr(), version_of(array)) if has_counter else object()

    def view(self, memory: memoryview, code: str, shape: tuple[int, ...]) -> Tensor:
        if not memory.nbytes:
            return torch.empty(shape, dtype=DTYPES[code], device="cpu")
        return torch.frombuffer(memory, dtype=DTYPES[code]).view(shape)

    def flat(self, array: Tensor) -> Tensor | None:
        return array.view(-1) if array.is_contiguous() else None

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def is_on_gpu(self, array: Tensor) -> bool:
        return array.is_cuda

    def storage(self, array: Tensor) -> int:
        return array.untyped_storage().data_ptr()

    def blank(self, code: str, shape: tuple[int, ...], size: int, is_on_gpu: bool) -> Any:
        if not is_on_gpu:
            return super().blank(code, shape, size, is_on_gpu)
        return torch.empty(shape, dtype=DTYPES[code], device=gpus.place_for("cuda"))

    def start_copies(
        self, pairs: Sequence[tuple[Tensor, Tensor]], memory: memoryview
    ) -> Callable[[], None]:
        return copies.start(pairs, memory).synchronize

    def clone(self, array: Tensor, to_host: bool) -> Tensor:
        return array.to("cpu", copy=True) if to_host else array.clone()

    def origin(self, value: Any) -> Origin:
        if not isinstance(value, Tensor):
            return super().origin(value)
        strides = torch.empty_like(value, device="meta").stride()
        return value.device.type, strides, value.requires_grad

    def rebuild(self, array: Tensor, origin: Origin, borrow: bool, is_spare: bool) -> Any:
        device, strides, requires_grad = origin
        if device == "numpy":
            is_record = array.dtype == torch.bfloat16
            data = array.view(torch.int16).numpy().view(BFLOAT16) if is_record else array.numpy()
            return data if is_spare else data.copy()
        if borrow:
            return array
        place = gpus.place_for(device)
        if is_spare and (array.device.type, array.stride()) == (place.type, strides):
            return array.requires_grad_(requires_grad)
        copy = torch.empty_strided(array.shape, strides, dtype=array.dtype, device=place)
        return copy.copy_(array).requires_grad_(requires_grad)

    def may_have_meshes(self) -> bool:
        return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()

    def find_meshes(self, pack: Callable[[], Any]) -> Callable[[Any], str] | None:
        may_have_zero = "torch.distributed.optim" in sys.modules
        if not (self.may_have_meshes() or (may_have_zero and torch.distributed.is_initialized())):
            return None
        from shoal.torch.elastic._meshes import Meshes

        meshes = Meshes(pack())
        return meshes.renew if meshes.are_any else None

    def generators(self) -> dict[str, Generator]:
        found = {"torch": torch.default_generator}
        if (generator := gpus.generator()) is not None:
            found["cuda"] = generator
        return super().generators() | {name: _described(each) for name, each in found.items()}

    def _bytes(self, array: Tensor) -> Tensor:
        return array.reshape(-1).contiguous().view(torch.uint8)

    def _words(self, data: Tensor) -> Tensor:
        return (data.clone() if data.storage_offset() % 8 else data).view(torch.int64)


def _described(generator: torch.Generator) -> Generator:
    return Generator(
        generator,
        lambda: generator.get_state().numpy(),
        lambda state: generator.set_state(torch.from_numpy(state.copy())),
        generator.manual_seed,
    )


arrays = _Tensors()
