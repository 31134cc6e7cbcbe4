"""Turns float32 into fewer bytes, and back. cpp/kernels/codecs.h has the format."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.runtime import _core

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# The encoding of a vector is that of its parts, if they are cut at multiples of this.
BLOCK = _core.CODEC_BLOCK_VALUES


class Codec(NamedTuple):
    # 32 leaves the values as they are.
    bits: int

    def size(self, count: int) -> int:
        return 4 * count if self.bits == 32 else _core.encoded_bytes(self.bits, count)

    def encode(self, values: Floats, residual: Floats | None = None) -> Bytes:
        """It adds the `residual` to the values, and leaves there what rounding has left out."""
        if self.bits == 32:
            return values.view(np.uint8)
        encoded = np.empty(self.size(len(values)), np.uint8)
        _core.encode(self.bits, values, residual, encoded)
        return encoded

    def decode(self, encoded: Bytes, into: Floats, weight: float = 1.0, adds: bool = False) -> None:
        if self.bits != 32:
            _core.decode(self.bits, encoded, weight, adds, into)
        elif adds:
            into += encoded.view(np.float32) * np.float32(weight)
        else:
            np.multiply(encoded.view(np.float32), np.float32(weight), out=into)
