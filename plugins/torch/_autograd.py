"""The blocking, out-of-place collectives, which gradients flow through as they do in Horovod."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._collectives import dealing, handles, session
from shoal._collectives.ops import Average, Reducing, Sum, resolve_op
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal.runtime._core import Kind
from shoal.torch import _grouped
from shoal.torch._compression import Compression, Compressor
from shoal.torch._shortcuts import with_shortcut
from shoal.torch._tensors import collectives

_Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, forward: _Map, backward: _Map, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        context.gradients_of = backward
        return tuple(forward(tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.gradients_of(gradients)


def _apply(
    tensors: Sequence[Tensor],
    forward: _Map,
    backward: _Map,
    compression: Compressor = Compression.none,
) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError("a grouped collective takes a list of tensors")
    packed = [compression.compress(each) for each in tensors]
    inputs = [data for data, _ in packed]
    if any(getattr(each, "requires_grad", False) for each in inputs):
        results = _Collective.apply(forward, backward, *inputs)  # type: ignore[no-untyped-call]
    else:
        results = forward(inputs)
    return [
        compression.decompress(r, context) for r, (_, context) in zip(results, packed, strict=True)
    ]


@with_shortcut(Kind.ALLREDUCE, torch.empty_like)
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    *,
    is_hierarchical_local: bool = False,
) -> Tensor:
    """Returns postscale_factor * op(prescale_factor * tensor) over the set's ranks.

    The default op is Average. Every rank gets the same bits. The gradient is the same allreduce of
    the upstream gradient. `is_hierarchical_local` keeps it within each machine.
    """
    if isinstance(name, bool):  # BlueFog's order.
        is_hierarchical_local, name = name, compression if isinstance(compression, str) else None
        compression = Compression.none
    how = (resolve_op(average, op), prescale_factor, postscale_factor, process_set)
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        return collectives.allreduce(
            tensor, None, name, *how, is_hierarchical_local=is_hierarchical_local
        )
    where: dict[str, Any] = {"is_hierarchical_local": is_hierarchical_local}
    return _apply(
        [tensor],
        lambda values: [collectives.allreduce(values[0], None, name, *how, **where)],
        lambda gradients: [allreduce(gradients[0], None, None, Compression.none, *how, **where)],
        compression,
    )[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    how = (resolve_op(average, op), prescale_factor, postscale_factor, process_set)
    return _apply(
        tensors,
        lambda values: handles.wait(_grouped.grouped_allreduce_async(values, None, name, *how)),
        lambda gradients: grouped_allreduce(gradients, None, None, Compression.none, *how),
        compression,
    )


@with_shortcut(Kind.BROADCAST, torch.empty_like)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the root's tensor. The root's gradient is the average of the upstream gradients."""
    if not getattr(tensor, "requires_grad", False):
        return collectives.broadcast(tensor, root_rank, name, process_set)

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        mean = allreduce(gradients[0], process_set=process_set)
        return [mean if session.rank() == root_rank else torch.zeros_like(mean)]

    return _apply(
        [tensor],
        lambda values: [collectives.broadcast(values[0], root_rank, name, process_set)],
        backward,
    )[0]


@with_shortcut(Kind.ALLGATHER)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenates the ranks' tensors in order along dimension 0, in which they may differ.

    A scalar counts as one row. The gradient is this rank's rows of the average upstream gradient.
    """
    if not getattr(tensor, "requires_grad", False):
        return collectives.allgather(tensor, name, process_set)
    return _apply(
        [tensor],
        lambda values: [collectives.allgather(values[0], name, process_set)],
        _own_rows([tensor], process_set),
    )[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    def forward(values: Sequence[Tensor]) -> Any:
        return handles.wait(_grouped.grouped_allgather_async(values, name, process_set))

    return tuple(_apply(tensors, forward, _own_rows(tensors, process_set)))


@with_shortcut(Kind.ALLTOALL)
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Member i gets the next `splits[i]` rows, by default an equal share. Returns what came here.

    With `splits`, it also returns how many rows came from each member.
    """
    if splits is None and not getattr(tensor, "requires_grad", False):
        return dealing.deal(tensor, None, name, process_set, blocking=True)[0]
    received: list[Tensor] = []

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        output, counts = dealing.deal(values[0], splits, name, process_set, blocking=True)
        received.append(torch.tensor(counts, dtype=torch.int32, device="cpu"))
        return [output]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        returned, _ = alltoall(gradients[0], received[0], None, process_set)
        return [
            torch.cat(
                [returned, returned.new_zeros(len(tensor) - len(returned), *tensor.shape[1:])]
            )
        ]

    (output,) = _apply([tensor], forward, backward)
    return output if splits is None else (output, received[0])


@with_shortcut(Kind.REDUCESCATTER, Tensor.new_empty)
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns this rank's share of the reduced rows. The first ranks get what is left over."""
    how = Reducing(op, prescale_factor, postscale_factor)
    if compression is Compression.none and not getattr(tensor, "requires_grad", False):
        result: Tensor = dealing.scatter(tensor, name, how, process_set, blocking=True)
        return result
    return _apply(
        [tensor],
        lambda values: [dealing.scatter(values[0], name, how, process_set, blocking=True)],
        _gathered(op, process_set, prescale_factor, postscale_factor),
        compression,
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    how = (op, process_set, prescale_factor, postscale_factor)

    def forward(values: Sequence[Tensor]) -> Any:
        return handles.wait(_grouped.grouped_reducescatter_async(values, name, *how))

    return _apply(tensors, forward, _gathered(*how), compression)


def _own_rows(tensors: Sequence[Tensor], process_set: ProcessSet) -> _Map:
    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        rows = [len(each) if each.dim() else 1 for each in tensors]
        counts = collectives.allgather(torch.tensor([rows], device="cpu"), None, process_set)
        starts = counts[: process_set.rank()].sum(0).tolist()
        means = grouped_allreduce(gradients, process_set=process_set)
        parts = zip(means, starts, rows, tensors, strict=True)
        return [mean.narrow(0, start, count).reshape(x.shape) for mean, start, count, x in parts]

    return backward


def _gathered(op: int, process_set: ProcessSet, prescale: float, postscale: float) -> _Map:
    def backward(gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        factor = prescale * postscale * (len(members_of(process_set)) if op == Sum else 1)
        return grouped_allgather([each * factor for each in gradients], None, process_set)

    return backward
