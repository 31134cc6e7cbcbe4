"""What a fit must keep besides its model and optimizer."""

import enum
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from shoal.torch._integrations.lightning.batches import batch_size_of
from shoal.torch._integrations.lightning.saves import Saves
from shoal.torch._integrations.lightning.strategy import own
from shoal.torch.elastic._extras import ModuleExtras
from shoal.torch.elastic.state import TorchState

# What ModelCheckpoint's `load_state_dict` does not restore.
_OF_CHECKPOINTS = (
    "dirpath",
    "current_score",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


class Stage(enum.StrEnum):
    BEFORE_BATCH = enum.auto()
    # Validation, and the end of the epoch, may be due.
    AFTER_STEP = enum.auto()
    AFTER_FIT = enum.auto()


class Progress:
    """Lightning's counters. Every step copies them, so they are plain numbers and text."""

    def __init__(
        self, pl: Any, trainer: Any, saves: Saves, adopt: Callable[[dict[str, Any]], None]
    ) -> None:
        self._pl, self._trainer, self._saves, self._adopt = pl, trainer, saves, adopt
        self.stage = Stage.BEFORE_BATCH
        self._first_lengths = self._lengths()
        self.loggers = [
            each
            for each in trainer.loggers
            if isinstance(each, pl.loggers.CSVLogger | pl.loggers.TensorBoardLogger)
        ]
        epoch_loop = trainer.fit_loop.epoch_loop
        fields = [
            (trainer, "should_stop"),
            (trainer, "accumulate_grad_batches"),
            (epoch_loop, "_batches_that_stepped"),
            (epoch_loop.val_loop, "_has_run"),
        ]
        self._fields = {name: (owner, name) for owner, name in fields}
        self._fields.update(self._counters(trainer.fit_loop, "fit_loop"))

    def state_dict(self) -> dict[str, Any]:
        return {
            "start_size": own.start_size,
            "batch_size": batch_size_of(self._trainer),
            "batches": self._trainer.num_training_batches,
            "stage": self.stage.value,
            "unfinished": self._saves.unfinished,
            "loaded_at": self._trainer.fit_loop._last_train_dl_reload_epoch,
            "fields": {path: getattr(*field) for path, field in self._fields.items()},
            "versions": [each.version for each in self.loggers],
            "lists": self._lengths(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for path, (owner, name) in self._fields.items():
            setattr(owner, name, saved["fields"][path])
        self.stage, self._saves.unfinished = Stage(saved["stage"]), saved["unfinished"]
        # Modules gather their steps' outputs in lists, which must not get a redone one twice.
        for name, length in saved["lists"].items():
            if not self._first_lengths.get(name):
                del (vars(self._trainer.lightning_module).get(name) or [])[length:]
        for logger, version in zip(self.loggers, saved["versions"], strict=False):
            if logger.version != version:
                _drop_unused_folder(logger)
                logger._version, logger._experiment = version, None
        self._adopt(saved)

    def _lengths(self) -> dict[str, int]:
        attributes = vars(self._trainer.lightning_module).items()
        return {name: len(each) for name, each in attributes if type(each) is list}

    def _counters(self, owner: Any, path: str) -> Iterator[tuple[str, tuple[Any, str]]]:
        progress = self._pl.loops.progress._BaseProgress
        for name, value in vars(owner).items():
            if isinstance(value, progress | self._pl.loops._Loop):
                yield from self._counters(value, f"{path}.{name}")
            elif isinstance(owner, progress):
                yield f"{path}.{name}", (owner, name)


def _drop_unused_folder(logger: Any) -> None:
    """A job that resumes has opened the next version before it learns its own."""
    folder = Path(logger.log_dir)
    if logger._experiment is not None and folder.is_dir():
        logger.finalize("success")
        files = list(folder.iterdir())
        if all(each.name == "hparams.yaml" or _is_bare_events(each) for each in files):
            for each in files:
                each.unlink()
            folder.rmdir()


def _is_bare_events(file: Path) -> bool:
    """TensorBoard puts the writer's process id into the name."""
    return file.name.startswith("events.out.") and str(os.getpid()) in file.name.split(".")


class Companions:
    """Schedulers, callbacks, the data module, and the metrics that callbacks decide by."""

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer = pl, trainer

    def state_dict(self) -> dict[str, Any]:
        return {
            "states": {key: each.state_dict() for key, each in self._members()},
            "checkpoints": {
                key: {name: getattr(each, name) for name in _OF_CHECKPOINTS}
                for key, each in self._members()
                if isinstance(each, self._pl.callbacks.ModelCheckpoint)
            },
            "metrics": self._trainer._logger_connector._callback_metrics,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        for key, each in self._members():
            vars(each).update(saved["checkpoints"].get(key, {}))
            if state := saved["states"].get(key):
                each.load_state_dict(state)
            if isinstance(each, self._pl.callbacks.Timer):  # Or it counts its time twice.
                each.on_train_start(trainer, trainer.lightning_module)
        trainer._logger_connector._callback_metrics = saved["metrics"]

    def _members(self) -> Iterator[tuple[str, Any]]:
        for number, config in enumerate(self._trainer.lr_scheduler_configs):
            yield f"scheduler {number}", config.scheduler
        for callback in self._trainer.callbacks:
            yield callback.state_key, callback
        if self._trainer.datamodule is not None:
            yield "data module", self._trainer.datamodule


def make_state(pl: Any, trainer: Any, progress: Progress, extras: ModuleExtras) -> TorchState:
    """`extras` is from before the first hook, which a newcomer runs for another epoch."""
    parts = set(trainer.strategy.model.modules())
    # Such as the averaged model of WeightAveraging.
    modules = {
        f"{type(callback).__name__}_{name}": each
        for callback in trainer.callbacks
        for name, each in vars(callback).items()
        if isinstance(each, nn.Module) and each not in parts
    }
    state = TorchState(
        trainer.strategy.model,
        trainer.optimizers[0],
        scaler=trainer.scaler,
        companions=Companions(pl, trainer),
        **modules,
        progress=progress,
    )
    # Loading it may make the optimizer anew and run hooks, so the rest must be loaded after it.
    names = state._declared.names
    names.insert(0, names.pop())
    state._extras["model"], state._records.has_started = extras, True
    return state
