"""Shows each parameter's forward and backward pass in the timeline."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from shoal.runtime import _core
from shoal.torch._optimizers.hooks import ParameterHook


class PassTracer:
    def __init__(self, models: list[nn.Module], hooks: Mapping[Tensor, ParameterHook]) -> None:
        self._removals: list[Callable[[], None]] = []
        for model in models:
            by_layer: dict[str, dict[str, Tensor]] = {}
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    by_layer.setdefault(name.rpartition(".")[0], {})[name] = parameter
            for path, parameters in by_layer.items():
                module, layer = model.get_submodule(path), _Layer(list(parameters))
                first = next(iter(parameters.values()))
                self._removals += [
                    layer.close,
                    module.register_forward_pre_hook(layer.before_forward).remove,
                    module.register_forward_hook(layer.after_forward).remove,
                    hooks[first].listen(layer.close)
                    if first in hooks
                    else first.register_hook(layer.close).remove,
                ]

    def remove(self) -> None:
        while self._removals:
            self._removals.pop()()

    __del__ = remove


class _Layer:
    """Its parameters share their hooks, each of which costs a step some microseconds."""

    def __init__(self, rows: list[str]) -> None:
        self._rows = b"".join(row.encode() + b"\xff" for row in rows)
        self._is_open = False
        # Kept, since a tracer may be removed after the modules have been cleared at exit.
        self._switch = _core.switch_activity

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model is not traced."""
        return _Layer, ([],)

    def before_forward(self, *_: object) -> None:
        self._switch(self._rows, self._is_open, b"FORWARD")
        self._is_open = True

    def after_forward(self, *_: object) -> None:
        was_open, self._is_open = self._is_open, torch.is_grad_enabled()
        self._switch(self._rows, was_open, b"GRADIENT COMPT." if self._is_open else b"")

    def close(self, *_: object) -> None:
        self._switch(self._rows, self._is_open, b"")
        self._is_open = False
