"""Horovod's callbacks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._elastic import loop
from shoal.keras._operations import broadcast_variables, to_host
from shoal.keras._variables import built, is_built

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives all ranks the root's weights and optimizer state, once, before the first batch.

    For a model that only its first batch builds, that is after it. Inside `elastic.run`, the state
    does this instead.
    """

    def __init__(
        self, root_rank: int, device: str = "", local_variables: Iterable[Any] | None = None
    ) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local = set(map(id, local_variables or ()))

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._broadcast()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._broadcast()

    def _broadcast(self) -> None:
        if self.broadcast_done or loop.is_running() or not is_built(model := self.model):
            return
        variables = [*model.weights, *built(model.optimizer, model).variables]
        broadcast_variables((v for v in variables if id(v) not in self._local), self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each epoch's logs over the ranks. List it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {name: to_host(value) for name, value in logs.items()}
        own = {name: value for name, value in own.items() if value.dtype.kind in "biuf"}
        everyones = allgather_object(own, "metrics")
        for name in own:  # Only some ranks may have validated.
            mean = np.mean([each[name] for each in everyones if name in each], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """From `start_epoch` until before `end_epoch`, the rate is `initial_lr * multiplier(epoch)`.

    A number m stands for `m ** (epoch - start_epoch)`. Without `staircase`, the rate is set before
    each batch, from a fractional epoch.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(initial_lr, int | float | np.number):
            raise ValueError(f"initial_lr must be a number, not {initial_lr!r}")
        self.initial_lr = float(initial_lr)
        self.multiplier = multiplier
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = self._steps = 0
        self._is_first_batch = True

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps") or 0
        if not (self.staircase or self._steps):
            raise ValueError("the number of steps in an epoch is not known; give steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch, self._is_first_batch = epoch, True

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        is_due, self._is_first_batch = self._is_first_batch or not self.staircase, False
        end = math.inf if self.end_epoch is None else self.end_epoch
        if is_due and self.start_epoch <= self._epoch < end:
            epoch = self._epoch if self.staircase else self._epoch + batch / self._steps
            factor = self.multiplier
            factor = factor(epoch) if callable(factor) else factor ** (epoch - self.start_epoch)
            self._set_rate(self.initial_lr * factor)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(to_host(self.model.optimizer.learning_rate))

    def _set_rate(self, rate: float) -> None:
        optimizer, earlier = self.model.optimizer, self._rate()
        optimizer.learning_rate = rate
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if self.momentum_correction and getattr(inner, "momentum", None) and earlier:
            # Keras's momenta include the rate. The factor `momentum` itself may be compiled in.
            for each in getattr(inner, "momentums", None) or getattr(inner, "_momentums", ()):
                each.assign(each * (self._rate() / earlier))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate linearly, batch by batch, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done, size = (epoch + 1 / self._steps) / warmup_epochs, session.size()
            return (1 + min(done, 1) * (size - 1)) / size

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the best model so far. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        placeholder = ".weights.h5" if save_weights_only else ".keras"
        super().__init__(placeholder, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("set BestModelCheckpoint's filepath before fit")
        super().on_train_begin(logs)
