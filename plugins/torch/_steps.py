"""Counts this rank's steps, for `shoal status`. Of several optimizers, only one counts."""

import weakref
from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from shoal._collectives import session

# An optimizer that has rested for this many of another's steps is taken to have finished.
_PATIENCE = 16


class _Counter:
    def __init__(self) -> None:
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._passed_over = 0

    def __call__(self, optimizer: Optimizer, arguments: object, options: object) -> None:
        if torch.compiler.is_compiling():
            return
        leader = self._leader()
        if leader is None or self._passed_over >= _PATIENCE:
            leader, self._leader = optimizer, weakref.ref(optimizer)
        self._passed_over = 0 if leader is optimizer else self._passed_over + 1
        if leader is optimizer:
            session.count_step()


registration = register_optimizer_step_post_hook(_Counter())
