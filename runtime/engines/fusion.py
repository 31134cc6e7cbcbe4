"""Runs ordered requests on an engine, several at a time where they can share a buffer.

On the host, inputs are copied into that buffer and never written, so an abandoned engine cannot
harm them. A GPU has no memory for a second copy of the gradients, so there they are overwritten.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.runtime._core import Kind
from shoal.runtime.engines.engine import AVERAGE, SUM, Engine

# From this size, a GPU's tensor goes alone. Copying it would cost more than a call of its own.
_ALONE_BYTES = 1 << 20


@dataclass(frozen=True)
class Operation:
    kind: Kind
    tensor: Tensor
    op: int = SUM
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    # If so, the result is the tensor itself. Ranks may differ in this.
    in_place: bool = False

    @staticmethod
    def can_overwrite(tensor: Tensor) -> bool:
        is_plain = tensor.is_cuda and not (tensor.is_inference() or tensor.is_neg())
        return is_plain and tensor.is_contiguous()


def _gather_counts(engine: Engine, count: int) -> list[int]:
    engine.allgather(counts := torch.full((engine.size,), count, dtype=torch.int64, device="cpu"))
    return counts.tolist()


def run_fused(
    engine: Engine,
    operations: list[Operation],
    gather_counts: Callable[[Engine, int], list[int]] = _gather_counts,
) -> Iterator[tuple[int, Tensor]]:
    """Yields each operation's index and its result."""
    groups: dict[object, list[int]] = {}
    for index, each in enumerate(operations):
        is_large = each.tensor.is_cuda and each.tensor.nbytes >= _ALONE_BYTES
        alone = index if each.kind == Kind.ALLGATHER or is_large else None
        groups.setdefault((each.kind, each.tensor.dtype, each.op, each.root, alone), []).append(
            index
        )
    for indices in groups.values():
        group = [operations[index] for index in indices]
        if group[0].kind == Kind.ALLGATHER:
            tensor = torch.atleast_1d(group[0].tensor)
            yield indices[0], _allgather(engine, tensor, gather_counts(engine, len(tensor)))
        else:
            yield from zip(indices, _reduce_or_broadcast(engine, group), strict=True)


def _reduce_or_broadcast(engine: Engine, group: list[Operation]) -> list[Tensor]:
    first = group[0]
    sizes = [each.tensor.numel() for each in group]
    is_direct = first.in_place and len(group) == 1
    # Through `data`, as the core's own writes also leave the version counter alone.
    buffer = first.tensor.data.view(-1) if is_direct else first.tensor.new_empty(sum(sizes))
    parts = [
        part.view(each.tensor.shape) for part, each in zip(buffer.split(sizes), group, strict=True)
    ]
    divisor = engine.size if first.op == AVERAGE else 1
    # A float16 average must not overflow as a sum. Dividing by a power of two is exact.
    headroom = 1 << (divisor - 1).bit_length() if buffer.dtype == torch.float16 else 1
    for part, each in zip(parts, group, strict=True):
        if first.kind == Kind.ALLREDUCE or engine.rank == first.root:
            _scale(part if is_direct else part.copy_(each.tensor), each.prescale / headroom)
    if len(buffer) and first.kind == Kind.ALLREDUCE:
        engine.allreduce(buffer, first.op)
    elif len(buffer):
        engine.broadcast(buffer, first.root)
    for part, each in zip(parts, group, strict=True):
        _scale(part, each.postscale * headroom / divisor)
    if len(group) == 1:
        return [parts[0].detach()]
    # A result that shared the buffer would keep all of it alive.
    return [
        each.tensor.data.copy_(part) if each.in_place else part.clone()
        for part, each in zip(parts, group, strict=True)
    ]


def _scale(tensor: Tensor, factor: float) -> None:
    if factor != 1:
        tensor.mul_(factor)


def _allgather(engine: Engine, tensor: Tensor, rows: list[int]) -> Tensor:
    padded = tensor.new_empty((engine.size, max(rows), *tensor.shape[1:]))
    padded[engine.rank, : len(tensor)] = tensor
    if padded.numel():
        engine.allgather(padded.view(-1))
    if min(rows) == max(rows):
        return padded.flatten(0, 1).detach()
    return torch.cat([share[:count] for share, count in zip(padded, rows, strict=True)])
