"""The callbacks that keep a KerasState in step with `fit`. Their order does not matter."""

from typing import Any

import keras

from shoal._data.settings import require_positive
from shoal._elastic.object_state import ObjectState
from shoal.keras import _epochs
from shoal.keras._state import KerasState

_Logs = dict[str, Any] | None


def _require(state: ObjectState, name: str) -> None:
    if name not in state._declared.names:
        raise ValueError(f"the state has no {name!r}; give {name}=0 when you make it")


class CommitStateCallback(keras.callbacks.Callback):
    """Tells the state of each finished step, and commits it after each epoch.

    Survivors of a fault go on from their last step, so `batches_per_commit` is seldom needed.
    """

    def __init__(self, state: KerasState, batches_per_commit: int | None = None) -> None:
        super().__init__()
        require_positive(batches_per_commit=1 if batches_per_commit is None else batches_per_commit)
        self.state, self.batches_per_commit = state, batches_per_commit
        self._has_epoch_ended = self._owes_step = False

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._has_epoch_ended = self._owes_step = False

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        # A resize after an epoch's last batch waits for the validation, and the other callbacks.
        self._owes_step = batch + 1 >= (self.params.get("steps") or batch + 2)
        if self._owes_step:
            return
        if self.state._counts_batches:
            self.state.batch = batch + 1
        self._end_step()
        if self.batches_per_commit and (batch + 1) % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._has_epoch_ended = True

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._end_epoch()

    def on_train_end(self, logs: _Logs = None) -> None:
        self._end_epoch()

    def _end_epoch(self) -> None:
        has_ended, self._has_epoch_ended = self._has_epoch_ended, False
        if has_ended:
            if self._owes_step:
                self._end_step()
            self.state.commit()

    def _end_step(self) -> None:
        _ = self.model  # On JAX, this puts the step's results into the variables.
        self.state.step_done()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Counts the epoch's finished batches in `state.batch`, and has `fit` go on after them."""

    def __init__(self, state: KerasState) -> None:
        super().__init__()
        _require(state, "batch")
        self.state, state._counts_batches = state, True

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        _epochs.plan_next_epoch(batch=self.state.batch)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Counts the finished epochs in `state.epoch`. Give that to `fit` as `initial_epoch`."""

    def __init__(self, state: KerasState) -> None:
        super().__init__()
        _require(state, "epoch")
        self.state = state

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        _epochs.plan_next_epoch(epoch=self.state.epoch)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.epoch += 1
