"""Collectives on lists of tensors, and on sparse ones. A list has one handle."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._collectives import handles
from shoal._collectives.dealing import reducescatter_async
from shoal._collectives.ops import Average, Max, Min, Product, resolve_op
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal.runtime.base.errors import UnsupportedOpError
from shoal.torch import _internals
from shoal.torch._tensors import collectives


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = (resolve_op(average, op), prescale_factor, postscale_factor, process_set)
    return _start(tensors, name, lambda each, n: collectives.allreduce_async(each, None, n, *how))


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = (resolve_op(average, op), prescale_factor, postscale_factor, process_set)
    return _start(tensors, name, lambda each, n: collectives.allreduce_async_(each, None, n, *how))


def grouped_allreduce_(tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
    """Takes the arguments of `grouped_allreduce_async_`, and returns the tensors as a tuple."""
    return handles.wait(grouped_allreduce_async_(tensors, *arguments, **options))


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _start(tensors, name, lambda each, n: collectives.allgather_async(each, n, process_set))


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = (op, process_set, prescale_factor, postscale_factor)
    return _start(tensors, name, lambda each, n: reducescatter_async(each, n, *how))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits, and gives everyone's entries in one uncoalesced tensor."""
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.sparse_coo:
        raise ValueError("sparse_allreduce_async needs a sparse tensor in COO layout")
    if op in (Min, Max, Product):
        raise UnsupportedOpError("sparse tensors can only be summed or averaged")
    own_indices, own_values = _internals.uncoalesced_entries(tensor)
    handle = grouped_allgather_async([own_indices.T, own_values.detach()], name, process_set)
    divisor = len(members_of(process_set)) if op == Average else 1

    def finish() -> Tensor:
        indices, values = handles.wait(handle)
        values = values if divisor == 1 else values / divisor
        return torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True)

    return finish


def _start(
    tensors: Sequence[Tensor], name: str | None, start: Callable[[Tensor, str | None], int]
) -> int:
    if isinstance(tensors, Tensor) or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError("a grouped collective takes a list of tensors")
    # With the count in each name, lists of different lengths do not half match.
    names = [name and f"{name} ({i + 1} of {len(tensors)})" for i in range(len(tensors))]
    return handles.group(map(start, tensors, names))
