"""Starts each of a group's collectives, through the fusion queue or point to point.

The queue serves only the whole job. It sends one copy per node across the network, and has NCCL.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from shoal._collectives import session
from shoal._collectives.heap import keep_freed_memory
from shoal._collectives.ops import Average, Max, Min, Product, Reducing, Sum
from shoal._collectives.team import Team
from shoal.torch._tensors import collectives

# A reduction of this size is taken as a sign of training on the host.
_GRADIENT_BYTES = 4 << 20
_KINDS: Any = ReduceOp.RedOpType
_OPS = {
    _KINDS.SUM: Sum,
    _KINDS.AVG: Average,
    _KINDS.MIN: Min,
    _KINDS.MAX: Max,
    _KINDS.PRODUCT: Product,
}
_BITWISE = {_KINDS.BAND: operator.and_, _KINDS.BOR: operator.or_, _KINDS.BXOR: operator.xor}


class Started(NamedTuple):
    handle: int
    # Gets the request's result, if that is not in its place yet.
    finish: Callable[[Any], object] | None = None


class Routes:
    def __init__(self, ranks: Sequence[int], name: str) -> None:
        self.team = Team(ranks, f"group {name}")
        self._is_everyone = list(ranks) == list(range(session.size()))
        nodes = len(session.nodes().nodes)
        self._ranks_per_link = session.size() / nodes if nodes > 1 else 0
        # Between nodes, the workers' own engines move large parts, if they have called the roll.
        self._calls_roll = self._is_everyone and nodes > 1
        self._dealer = Team(ranks, f"group {name}", calls_roll=self._calls_roll)
        self._names = (f"call {number} in group {name}" for number in itertools.count(1))

    def allreduce(self, tensor: Tensor, op: Any) -> Started:
        if op.op in _BITWISE:
            return self._fold(tensor, _BITWISE[op.op], tensor, slice(None))
        how = _reducing(op, tensor)
        if self._is_everyone:
            return Started(collectives.allreduce_async_(tensor, None, next(self._names), *how))
        return Started(self.team.allreduce(tensor, how, None, in_place=True, blocking=False))

    def broadcast(self, tensor: Tensor, root: int) -> Started:
        if self._is_everyone:
            return Started(collectives.broadcast_async_(tensor, root, next(self._names)))
        return Started(self.team.broadcast(tensor, self.team.ranks[root], None, True, False))

    def allgather(self, tensor: Tensor, output: Tensor | None) -> Started:
        """Without `output`, the request's result is the flat tensors, concatenated."""
        flat = tensor.detach().reshape(-1)
        if not self._prefers_queue(tensor, from_ranks=1):
            return Started(self.team.allgather(flat, None, False, output))
        handle = collectives.allgather_async(flat, next(self._names))
        if output is None:
            return Started(handle)
        return Started(handle, lambda gathered: output.copy_(gathered.view(output.shape)))

    def reducescatter(self, tensor: Tensor, counts: list[int], op: Any, output: Tensor) -> Started:
        flat, start = tensor.detach().reshape(-1), sum(counts[: self.team.index])
        own = slice(start, start + counts[self.team.index])
        if op.op in _BITWISE:
            return self._fold(flat, _BITWISE[op.op], output, own)
        how = _reducing(op, tensor)
        if not self._prefers_queue(tensor, from_ranks=3):
            name = self._name_for_dealer()
            return Started(self._dealer.reducescatter(flat, counts, how, name, False, output))
        handle = collectives.allreduce_async(flat, None, next(self._names), *how)
        return Started(handle, lambda total: output.copy_(total[own].view(output.shape)))

    def alltoall(self, tensor: Tensor, counts: list[int], output: Tensor) -> Started:
        return Started(
            self._dealer.alltoall(tensor, counts, self._name_for_dealer(), False, output)
        )

    def _name_for_dealer(self) -> str | None:
        """An unnamed roll call would count among the script's own requests."""
        return next(self._names) if self._calls_roll else None

    def _prefers_queue(self, tensor: Tensor, from_ranks: int) -> bool:
        """With so many ranks on each of several nodes, point-to-point messages are slower."""
        has_engine = tensor.device.type in session.engine_devices
        return self._is_everyone and (has_engine or self._ranks_per_link >= from_ranks)

    def _fold(self, tensor: Tensor, combine: Any, output: Tensor, kept: slice) -> Started:
        if tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(f"a bitwise reduction needs integers, not {tensor.dtype}")

        def finish(gathered: Tensor) -> None:
            parts = gathered.view(len(self.team.ranks), tensor.numel())[:, kept]
            output.copy_(functools.reduce(combine, parts).view(output.shape))

        return Started(self.allgather(tensor, None).handle, finish)


def _reducing(op: Any, tensor: Tensor) -> Reducing:
    if tensor.is_cpu and tensor.nbytes >= _GRADIENT_BYTES:
        keep_freed_memory()
    if op.op == _KINDS.PREMUL_SUM:
        return Reducing(Sum, float(op.__getstate__()[1]))
    return Reducing(_OPS[op.op])


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().reshape(-1) for each in tensors])


def spread(flat: Tensor, outputs: Sequence[Tensor]) -> None:
    for output, part in zip(outputs, flat.split([each.numel() for each in outputs]), strict=True):
        output.copy_(part.view(output.shape))
