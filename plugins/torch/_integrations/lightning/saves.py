"""Lets ModelCheckpoint's saves be cut short by a fault, and be done again."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shoal._collectives import session


def save_whole(checkpoint: Any, path: Path) -> None:
    """Lightning moves the file in from /tmp, which is a copy if that is another file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (partial := path.with_name(f".{path.name}.partial")).open("wb") as file:
        torch.save(checkpoint, file)
    partial.replace(path)


class Saves:
    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer = pl, trainer
        # The callbacks that a fault has interrupted at the end of this step.
        self.unfinished: list[str] = []
        # The step at which a ModelCheckpoint found each of its file names free.
        self._claims: dict[tuple[str, str], int] = {}

    def end_batch(self, stock: Callable[..., None], callback: Any, *args: Any) -> None:
        """Around hooks that communicate after the update. A fault there must not cost the step."""
        before = {k: copy.copy(v) if type(v) is dict else v for k, v in vars(callback).items()}
        try:
            stock(callback, *args)
        except Exception:
            if not session.has_aborted():
                raise
            vars(callback).update(before)
            self.unfinished.append(callback.state_key)

    def file_exists(
        self, stock: Callable[..., bool], callback: Any, path: str, trainer: Any
    ) -> Any:
        """A save that is redone takes its old name, and not one that ends in "-v1"."""
        key, step = (callback.state_key, path), trainer.global_step
        if not stock(callback, path, trainer):
            self._claims[key] = step
        return trainer.strategy.broadcast(self._claims.get(key, -1) < step)

    def finish(self) -> None:
        """With the counters of that moment, from which Lightning tells how to resume."""
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        total, current = epoch_loop.batch_progress.total, epoch_loop.batch_progress.current
        due = [each for each in trainer.checkpoint_callbacks if each.state_key in self.unfinished]
        with (
            mock.patch.object(total, "completed", total.completed - 1),
            mock.patch.object(current, "completed", current.completed - 1),
        ):
            for callback in due:
                self._pl.callbacks.ModelCheckpoint.on_train_batch_end(
                    callback, trainer, trainer.lightning_module, None, None, epoch_loop.batch_idx
                )
