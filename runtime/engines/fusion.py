"""Runs ordered requests on an engine, several at a time where they can share a buffer.

Inputs are copied into that buffer and never written, so an aborted engine cannot harm them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.runtime._core import Kind
from shoal.runtime.engines.engine import AVERAGE, SUM, Engine


@dataclass(frozen=True)
class Operation:
    kind: Kind
    tensor: Tensor
    op: int = SUM
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0


def run_fused(engine: Engine, operations: list[Operation]) -> Iterator[tuple[int, Tensor]]:
    """Yields each operation's index and its result, a new tensor."""
    groups: dict[object, list[int]] = {}
    for index, each in enumerate(operations):
        alone = index if each.kind == Kind.ALLGATHER else None
        groups.setdefault((each.kind, each.tensor.dtype, each.op, each.root, alone), []).append(
            index
        )
    for indices in groups.values():
        group = [operations[index] for index in indices]
        if group[0].kind == Kind.ALLGATHER:
            yield indices[0], _allgather(engine, group[0].tensor)
        else:
            yield from zip(indices, _reduce_or_broadcast(engine, group), strict=True)


def _reduce_or_broadcast(engine: Engine, group: list[Operation]) -> list[Tensor]:
    first = group[0]
    sizes = [each.tensor.numel() for each in group]
    buffer = first.tensor.new_empty(sum(sizes))
    parts = [
        part.view(each.tensor.shape) for part, each in zip(buffer.split(sizes), group, strict=True)
    ]
    divisor = engine.size if first.op == AVERAGE else 1
    # A float16 average must not overflow as a sum. Dividing by a power of two is exact.
    headroom = 1 << (divisor - 1).bit_length() if buffer.dtype == torch.float16 else 1
    for part, each in zip(parts, group, strict=True):
        if first.kind == Kind.ALLREDUCE or engine.rank == first.root:
            _scale(part.copy_(each.tensor), each.prescale / headroom)
    if len(buffer) and first.kind == Kind.ALLREDUCE:
        engine.allreduce(buffer, first.op)
    elif len(buffer):
        engine.broadcast(buffer, first.root)
    for part, each in zip(parts, group, strict=True):
        _scale(part, each.postscale * headroom / divisor)
    # A result that shared the buffer would keep all of it alive.
    return [part.clone() if len(parts) > 1 else part.detach() for part in parts]


def _scale(tensor: Tensor, factor: float) -> None:
    if factor != 1:
        tensor.mul_(factor)


def _allgather(engine: Engine, tensor: Tensor) -> Tensor:
    tensor = torch.atleast_1d(tensor)
    counts = torch.full((engine.size,), len(tensor), dtype=torch.int64, device=tensor.device)
    engine.allgather(counts)
    rows = counts.tolist()
    padded = tensor.new_empty((engine.size, max(rows), *tensor.shape[1:]))
    padded[engine.rank, : len(tensor)] = tensor
    if padded.numel():
        engine.allgather(padded.view(-1))
    if min(rows) == max(rows):
        return padded.flatten(0, 1).detach()
    return torch.cat([share[:count] for share, count in zip(padded, rows, strict=True)])
