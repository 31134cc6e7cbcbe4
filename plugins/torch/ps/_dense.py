"""Tensors that are flattened, concatenated and cut into the rows of a dense table."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shoal._tables import servers
from shoal._tables.servers import Array, Batch
from shoal.runtime.protocol.tables import Spec
from shoal.torch import _internals

_BLOCK = 4096


class Blocks:
    """Its arrays have the rows in the order of `batch`, which is by shard."""

    def __init__(self, name: str, tensors: Sequence[Tensor], is_double: bool) -> None:
        self.tensors = tensors
        self._sizes = [each.numel() for each in tensors]
        total = sum(self._sizes)
        self.spec = Spec(
            name, "float64" if is_double else "float32", min(_BLOCK, total), is_dense=True
        )
        self._rows = -(-total // self.spec.width)
        self._sorted: tuple[servers.Servers, Batch] | None = None
        self._versions = self._read_versions()

    @property
    def batch(self) -> Batch:
        tables = servers.current()
        if self._sorted is None or self._sorted[0] is not tables:
            self._sorted = tables, tables.sort(self.spec, np.arange(self._rows))
        return self._sorted[1]

    def blank(self) -> Array:
        return np.empty((self._rows, self.spec.width), self.spec.dtype)

    def pack(self, values: Sequence[Tensor | None]) -> Array:
        """Of values shaped like the tensors. None is zeros."""
        flat = np.zeros((self._rows, self.spec.width), self.spec.dtype)
        for part, value in zip(self._parts(flat), values, strict=True):
            if value is not None:
                part.copy_(value.detach().to_dense())
        if len(self.batch.counts) == 1:
            return flat
        return flat[self.batch.ids]

    def spread(self, numbers: Array, batch: Batch) -> Array:
        """Gives each value in those rows its tensor's number, and the padding zero."""
        padding = self._rows * self.spec.width - sum(self._sizes)
        flat = np.repeat(np.append(numbers, 0).astype(np.int32), [*self._sizes, padding])
        return flat.reshape(self._rows, -1)[batch.ids]

    def unpack(self, rows: Array) -> None:
        """Into the tensors."""
        flat = rows if len(self.batch.counts) == 1 else rows[self.batch.places]
        for tensor, part in zip(self.tensors, self._parts(flat), strict=True):
            tensor.data.copy_(part if tensor.is_floating_point() else part.round())

    def was_overwritten(self) -> bool:
        """Since the last call, and not by `unpack`: by `load_state_dict`, say."""
        earlier, self._versions = self._versions, self._read_versions()
        return earlier != self._versions

    def _read_versions(self) -> list[int]:
        return list(map(_internals.version_of, self.tensors))

    def _parts(self, flat: Array) -> list[Tensor]:
        parts = torch.from_numpy(flat).view(-1)[: sum(self._sizes)].split(self._sizes)
        return [part.view(each.shape) for part, each in zip(parts, self.tensors, strict=True)]
