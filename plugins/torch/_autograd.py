"""The blocking, out-of-place collectives, which gradients flow through as they do in Horovod."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shoal._common import session
from shoal._common.ops import resolve_op
from shoal.torch._compression import Compression, Compressor
from shoal.torch._tensors import collectives

_Map = Callable[[Tensor], Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: _Map, backward: _Map) -> Tensor:
        context.gradient_of = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient_of(gradient), None, None


def _apply(tensor: Tensor, forward: _Map, backward: _Map) -> Tensor:
    if not getattr(tensor, "requires_grad", False):
        return forward(tensor)
    result: Tensor = _Collective.apply(tensor, forward, backward)  # type: ignore[no-untyped-call]
    return result


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Returns postscale_factor * op(prescale_factor * tensor) over all ranks.

    The default op is Average. Every rank gets the same bits. The gradient is the same allreduce of
    the upstream gradient.
    """
    how = (resolve_op(average, op), prescale_factor, postscale_factor)
    compressed, context = compression.compress(tensor)
    reduced = _apply(
        compressed,
        lambda value: collectives.allreduce(value, None, name, *how),
        lambda gradient: allreduce(gradient, None, None, Compression.none, *how),
    )
    return compression.decompress(reduced, context)


def broadcast(tensor: Tensor, root_rank: int, name: str | None = None) -> Tensor:
    """Returns the root's tensor. The root's gradient is the average of the upstream gradients."""

    def backward(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient)
        return mean if session.rank() == root_rank else torch.zeros_like(mean)

    return _apply(tensor, lambda value: collectives.broadcast(value, root_rank, name), backward)


def allgather(tensor: Tensor, name: str | None = None) -> Tensor:
    """Joins the ranks' tensors along dimension 0, in which they may differ, in rank order.

    A scalar counts as one row. The gradient is this rank's rows of the average upstream gradient.
    """

    def backward(gradient: Tensor) -> Tensor:
        rows = len(tensor) if tensor.dim() else 1
        counts = collectives.allgather(torch.tensor(rows, device="cpu"))
        start = int(counts[: session.rank()].sum())
        return allreduce(gradient).narrow(0, start, rows).reshape(tensor.shape)

    return _apply(tensor, lambda value: collectives.allgather(value, name), backward)
