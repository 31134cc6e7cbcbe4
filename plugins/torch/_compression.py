"""Ways to shrink a tensor for an allreduce."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """Returns what to send, and a context for `decompress`."""

    def decompress(self, tensor: Tensor, context: Any) -> Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def __str__(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        if self._dtype is None or not tensor.is_floating_point():
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype | None) -> Tensor:
        return tensor if context is None else tensor.to(context)


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
