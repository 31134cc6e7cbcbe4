"""`KerasState`."""

from typing import Any

import keras
import numpy as np

from shoal._elastic.in_place import InPlaceValues
from shoal._elastic.values import Values, Watch
from shoal.keras import _epochs
from shoal.keras._backend import backend
from shoal.keras._base import Held
from shoal.keras._operations import to_host
from shoal.keras._variables import built, is_built
from shoal.numpy._leaves import as_stored
from shoal.numpy._state import NumpyState

_KINDS = keras.Layer, keras.optimizers.Optimizer


def _captured(values: list[Any]) -> dict[str, Any]:
    """By number, since the names of a model's layers depend on how many the process has made."""
    return {str(n): as_stored(np.array(to_host(each), order="C")) for n, each in enumerate(values)}


class _VariablesWatch:
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def mark(self) -> Held:
        return backend.hold(self._owner.variables)

    def is_at(self, mark: Held, is_script_paused: bool) -> bool:
        return mark.is_whole(is_script_paused)

    def capture_at(self, mark: Held) -> object:
        return _captured(mark.values())

    def undo(self, mark: Held) -> bool:
        for variable, value in zip(self._owner.variables, mark.values(), strict=True):
            variable.assign(value)
        return True

    def close(self) -> None:
        pass


class _KerasValues(InPlaceValues):
    are_written_in_place = False

    def with_variables(self) -> dict[str, Any]:
        values = {name: getattr(self.owner, name) for name in self.names}
        return {name: each for name, each in values.items() if isinstance(each, _KINDS)}

    def trained(self) -> set[str]:
        return set(self.with_variables())

    def watchable(self) -> dict[str, object]:
        found = self.with_variables().items()
        return {name: each for name, each in found if name not in self._declared.per_rank}

    def watch(self, name: str) -> Watch:
        return _VariablesWatch(getattr(self.owner, name))

    def _capture(self, name: str) -> object:
        value = getattr(self.owner, name)
        return _captured(value.variables) if isinstance(value, _KINDS) else super()._capture(name)

    def _load(self, name: str, captured: Any, is_sync: bool) -> None:
        if not isinstance(value := getattr(self.owner, name), _KINDS):
            super()._load(name, captured, is_sync)
            return
        if len(captured) != len(value.variables):
            raise ValueError(f"it has {len(captured)} variables, not {len(value.variables)}")
        for variable, array in zip(value.variables, captured.values(), strict=True):
            dtype = to_host(keras.ops.zeros((), variable.dtype)).dtype
            if array.dtype != as_stored(np.empty(0, dtype)).dtype:
                raise ValueError(f"{variable.path} was of {array.dtype}, and is now of {dtype}")
            variable.assign(array.view(dtype))


class KerasState(NumpyState):
    """Restores in place a built model and its optimizer, and any others under further keywords.

    The rest is as in NumpyState.
    """

    # Whether an UpdateBatchStateCallback keeps `batch`.
    _counts_batches = False

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"expected a model of Keras 3, not {type(model).__name__}")
        if not is_built(model):
            raise ValueError("the model must be built first: give it an Input, or call it once")
        optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        # `compile` may have wrapped it, for mixed precision.
        if getattr(getattr(model, "optimizer", None), "inner_optimizer", ()) is optimizer:
            optimizer = model.optimizer
        if optimizer is None:
            raise ValueError("compile the model first, or give an optimizer")
        for name, each in kwargs.items():
            if isinstance(each, keras.optimizers.Optimizer) and not each.built:
                raise ValueError(f"call build(variables) on {name!r} first")
        super().__init__(model=model, optimizer=built(optimizer, model), **kwargs)

    def _tracked_values(self) -> Values:
        return self._keras_values()

    def _keras_values(self) -> _KerasValues:
        return _KerasValues(self, self._declared, self._journal.group)

    def _note_interruption(self, wanted_rollback: str) -> None:
        for each in self._keras_values().with_variables().values():
            backend.mend([*each.variables, *getattr(each, "metrics_variables", ())])
        _epochs.drop_plan()
        super()._note_interruption(wanted_rollback)

    def _note_entry(self) -> None:
        if self._declared.decentralized or self._declared.per_rank & {"model", "optimizer"}:
            raise ValueError("the model of a KerasState must be the same on all ranks")
        super()._note_entry()
