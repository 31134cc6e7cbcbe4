"""Keras on PyTorch. Gradients on a GPU go through NCCL."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shoal._collectives import handles, session
from shoal._collectives.framework import dtype_name
from shoal._elastic import loop
from shoal._elastic.group import Group
from shoal.keras._base import Backend, Held
from shoal.numpy._leaves import Collective, Exchange, Leaf
from shoal.torch._internals import version_of
from shoal.torch._tensors import collectives
from shoal.torch.elastic._watches import COPIED_BYTES


class _Held:
    """Large variables change only in the update, so their versions are noted in place of a copy."""

    def __init__(self, variables: Sequence[Any]) -> None:
        live = [each.value.detach() for each in variables]
        is_small = sum(each.nbytes for each in live) <= COPIED_BYTES
        self._values = [each.clone() if is_small or each.ndim < 2 else each for each in live]
        self._watched = [
            (variable, each.data_ptr(), version_of(each))
            for variable, each, kept in zip(variables, live, self._values, strict=True)
            if each is kept
        ]

    def is_whole(self, is_script_paused: bool) -> bool:
        # An operation that is under way has not changed its tensor's version yet.
        return all(
            is_script_paused and (each.value.data_ptr(), version_of(each.value)) == tuple(then)
            for each, *then in self._watched
        )

    def values(self) -> list[Any]:
        return self._values


@functools.lru_cache(16)
def _exchange(collective: Collective, leaves: tuple[Leaf, ...]) -> Exchange:
    return Exchange(collective, leaves)


def _reduce(collective: Collective, tensors: dict[str, Any]) -> dict[str, Any]:
    if collective.is_optional and session.is_late():
        return tensors
    dense = {name: each.detach().to_dense() for name, each in tensors.items()}
    leaves = (Leaf(name, tuple(each.shape), dtype_name(each)) for name, each in dense.items())
    _exchange(collective, tuple(leaves)).agree()

    def start(tensor: Any, name: str) -> int:
        name = f"{collective.name} {name}"
        return collectives.allreduce_async_(
            tensor, None, name, *collective.how, collective.process_set
        )

    handles.run_all(dense, start)
    # What an aborted collective has left on a GPU must not reach the weights.
    if loop.is_running():
        Group().confirm()
    if collective.is_step:
        session.count_step()
    return dense


_reduce_eagerly = torch.compiler.disable(_reduce)


class _Torch(Backend):
    def reduce(self, collective: Collective, tensors: dict[str, Any]) -> dict[str, Any]:
        reduced: dict[str, Any] = _reduce_eagerly(collective, tensors)
        return reduced

    def hold(self, variables: Sequence[Any]) -> Held:
        return _Held(variables)


backend = _Torch()
