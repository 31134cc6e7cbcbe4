"""Parameters that lie side by side in one flat tensor, of which each rank steps a shard."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._collectives import handles, session
from shoal._collectives.grid import Grid
from shoal.torch._tensors import collectives

# Smaller buckets overlap more of the backward pass, and larger ones need fewer requests.
_BUCKET_BYTES = 32 << 20


class Bucket:
    def __init__(self, parameters: Sequence[Tensor], name: str) -> None:
        self.parameters = parameters
        self.count = sum(each.numel() for each in parameters)
        self.shard = parameters[0].new_empty(0).requires_grad_()
        self.name = name
        self._strides = [torch.empty_like(each, device="meta").stride() for each in parameters]
        self._missing = set(parameters)
        self._handle: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        laid_out = ("_flat", "_gradients", "_places")
        return {key: value for key, value in vars(self).items() if key not in laid_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Copies of the parameters no longer lie in one tensor."""
        vars(self).update(state)
        self.forget()
        self.lay_out(self._grid)

    def lay_out(self, grid: Grid) -> None:
        """Moves the parameters into a tensor that is padded for the job's size."""
        self._grid, self.share = grid, grid.share(self.count)
        self._flat = self.shard.new_zeros(len(self.share) * grid.size)
        self._gradients = torch.zeros_like(self._flat)
        self._places = dict(zip(self.parameters, self.unflatten(self._gradients), strict=True))
        for parameter, view in zip(self.parameters, self.unflatten(self._flat), strict=True):
            parameter.data = view.copy_(parameter.data)
        self.shard.grad, self.shard.data = None, self._own(self._flat)

    def unflatten(self, flat: Tensor) -> Iterator[Tensor]:
        parts = flat[: self.count].split([each.numel() for each in self.parameters])
        for part, parameter, strides in zip(parts, self.parameters, self._strides, strict=True):
            yield part.as_strided(parameter.shape, strides)

    def spans(self) -> Iterator[slice]:
        """Where each parameter lies in this rank's shard. It is empty for those outside."""
        sizes = (each.numel() for each in self.parameters)
        bounds = itertools.accumulate(sizes, initial=-self.share.start)
        return (slice(max(0, start), max(0, end)) for start, end in itertools.pairwise(bounds))

    def shard_of(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of values that are shaped like the parameters."""
        flat = tensors[0].new_zeros(len(self._flat), device=self._flat.device)
        for view, tensor in zip(self.unflatten(flat), tensors, strict=True):
            view.copy_(tensor)
        return self._own(flat).clone()

    def whole_of(self, shard: Tensor) -> list[Tensor]:
        """The reverse, from all ranks' shards, in host memory."""
        flat = shard.new_empty(len(self._flat), device="cpu")
        self._own(flat).copy_(shard)
        handles.wait(self._grid.allgather_(flat, self.name))
        return [each.clone() for each in self.unflatten(flat)]

    def add_gradient(self, parameter: Tensor, op: int) -> None:
        """The last one starts the reduction. A missing gradient counts as zeros."""
        gradient, place = parameter.grad, self._places[parameter]
        if gradient is None:
            place.zero_()
        else:
            place.copy_(gradient.detach().to_dense())
        self._missing.discard(parameter)
        if self._missing:
            return
        if self._has_engine():
            self._handle = collectives.allreduce_async_(self._gradients, None, self.name, op)
        else:
            self._handle = self._grid.reducescatter_(self._gradients, op, self.name)

    def finish_reduction(self) -> None:
        if (handle := self._handle) is not None:
            self._handle = None
            handles.wait(handle)
            self.shard.grad = self._own(self._gradients)

    def start_gathering(self) -> int:
        if not self._has_engine():
            return self._grid.allgather_(self._flat, self.name)
        handle = collectives.allgather_async(self.shard.detach(), self.name)
        return handles.group([handle], functools.partial(self._take_in, self._grid.order()))

    def forget(self) -> None:
        self._missing, self._handle = set(self.parameters), None

    def is_in_place(self) -> bool:
        """False once the model has been moved or cast."""
        start = self._flat.untyped_storage().data_ptr()
        return all(each.untyped_storage().data_ptr() == start for each in self.parameters)

    def _take_in(self, order: list[int], results: list[Tensor]) -> None:
        shape = (self._grid.size, len(self.share))
        self._flat.view(shape).copy_(results[0].view(shape)[order])

    def _has_engine(self) -> bool:
        return self._flat.device.type in session.engine_devices

    def _own(self, flat: Tensor) -> Tensor:
        return flat[self.share.start : self.share.stop]


def fill_buckets(parameters: Sequence[Tensor], names: dict[Tensor, str]) -> list[Bucket]:
    runs: dict[object, list[list[Tensor]]] = {}
    size = 0
    for parameter in parameters:
        kind = runs.setdefault((parameter.dtype, parameter.device), [[]])
        size = parameter.nbytes + (size if kind[-1] else 0)
        if kind[-1] and size > _BUCKET_BYTES:
            kind.append([])
            size = parameter.nbytes
        kind[-1].append(parameter)
    return [
        Bucket(run, f"{names[run[0]]} and its bucket") for kind in runs.values() for run in kind
    ]
