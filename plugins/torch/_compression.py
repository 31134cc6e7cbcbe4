"""Ways to shrink a tensor for an allreduce."""

from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from shoal._collectives.codecs import Codec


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


class Quantizer:
    """Encoded values cannot be added, so these have an allreduce of their own."""

    def __init__(self, bits: int) -> None:
        self.codec = Codec(bits)

    def __str__(self) -> str:
        return f"int{self.codec.bits}"

    def compress(self, tensor: Tensor, context: Any = None) -> NoReturn:
        raise ValueError(
            f"Compression.{self} is only for DistributedOptimizer, DiLoCoOptimizer and "
            "compression_hook"
        )

    decompress = compress


class Compression:
    """The built-in compressors. Any object with `compress` and `decompress` serves too."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
    int8: Compressor = Quantizer(8)
    int4: Compressor = Quantizer(4)
