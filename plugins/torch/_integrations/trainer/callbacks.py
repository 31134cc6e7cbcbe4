"""Keeps what training changes in the callbacks of Hugging Face's `Trainer`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from shoal._collectives import session
from shoal.torch._integrations import notices
from shoal.torch.elastic._extras import changed, settings_in


class Callbacks:
    """Their plain public attributes, such as a count of patience.

    What a callback sets in `on_train_begin` may depend on its rank, and stays its own.
    """

    def __init__(self, trainer: Any) -> None:
        self._model, every = trainer.model, trainer.callback_handler.callbacks
        # These hold only what belongs to this process, such as a progress bar.
        self._reporters = [
            each
            for each in every
            if type(each).__module__.startswith("transformers.")
            and not isinstance(each, ExportableState)
        ]
        self._kept = [each for each in every if each not in self._reporters]
        self._first: list[dict[str, Any]] = []
        self._waiting: list[dict[str, Any]] = [{} for _ in self._kept]
        self.has_begun = self.was_first = False

    def changes(self) -> list[dict[str, Any]]:
        if not self.has_begun:
            return self._waiting
        pairs = zip(self._kept, self._first, strict=True)
        return [changed(settings_in(vars(each)), first) for each, first in pairs]

    def apply(self, changes: list[dict[str, Any]]) -> None:
        self._waiting = changes
        for each, first, own in zip(self._kept, self._first, changes, strict=False):
            vars(each).update(first | own)

    @contextlib.contextmanager
    def beginning(self, is_first: bool) -> Iterator[None]:
        """Around `on_train_begin`, which must not undo what training has done."""
        changes = self.changes()
        held = [_objects_in(each) if self.has_begun else {} for each in self._kept]
        self.apply([{} for _ in self._kept])
        for each in self._reporters + self._kept:
            if self.has_begun and getattr(each, "_initialized", False):
                each._initialized = False  # A logger then opens its run.
        yield
        self._first = [settings_in(vars(each)) for each in self._kept]
        self.has_begun, self.was_first = True, is_first
        for each, objects in zip(self._kept, held, strict=True):
            vars(each).update(objects)
            if session.is_elastic() and any(map(self._is_trained, vars(each).values())):
                name = type(each).__name__
                notices.say(f"{name} holds tensors of its own, which a new worker will not get")
        self.apply(changes)

    def _is_trained(self, value: object) -> bool:
        return isinstance(value, torch.Tensor | torch.nn.Module) and value is not self._model


def _objects_in(callback: object) -> dict[str, Any]:
    plain = bool | int | float | str | None
    return {name: each for name, each in vars(callback).items() if not isinstance(each, plain)}
