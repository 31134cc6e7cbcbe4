"""Keras on JAX."""

from collections.abc import Sequence
from typing import Any

import shoal.jax
from shoal.jax import _operations, _trees
from shoal.keras._base import Backend, Held
from shoal.numpy._leaves import Collective


class _Held:
    def __init__(self, variables: Sequence[Any]) -> None:
        self._held = _trees.Held([each.value for each in variables])

    def is_whole(self, is_script_paused: bool) -> bool:
        return self._held.is_whole

    def values(self) -> list[Any]:
        return list(self._held.tree())


class _Jax(Backend):
    facts = shoal.jax

    def reduce(self, collective: Collective, tensors: dict[str, Any]) -> dict[str, Any]:
        return _operations.apply(collective, tensors)

    def hold(self, variables: Sequence[Any]) -> Held:
        return _Held(variables)

    def mend(self, variables: Sequence[Any]) -> None:
        """`fit` takes the values out of the variables, and donates them to each step."""
        for each in variables:
            if each._value is None or not _trees.is_intact(each._value):
                each._value = _trees.blank_like(each)


backend = _Jax()
