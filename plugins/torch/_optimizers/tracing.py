"""Shows each parameter's forward and backward pass in the timeline."""

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.runtime import _core


class PassTracer:
    def __init__(self, models: list[nn.Module]) -> None:
        self._layers: list[_Layer] = []
        self._registrations: list[RemovableHandle] = []
        for model in models:
            by_layer: dict[str, dict[str, Tensor]] = {}
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    by_layer.setdefault(name.rpartition(".")[0], {})[name] = parameter
            for path, parameters in by_layer.items():
                module, layer = model.get_submodule(path), _Layer(list(parameters))
                self._layers.append(layer)
                self._registrations += [
                    module.register_forward_pre_hook(layer.before_forward),
                    module.register_forward_hook(layer.after_forward),
                    next(iter(parameters.values())).register_hook(layer.close),
                ]

    def remove(self) -> None:
        while self._registrations:
            self._registrations.pop().remove()
        for layer in self._layers:
            layer.close()

    __del__ = remove


class _Layer:
    """Its parameters share their hooks, each of which costs a step some microseconds."""

    def __init__(self, rows: list[str]) -> None:
        self._rows = rows
        self._is_open = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model is not traced."""
        return _Layer, ([],)

    def before_forward(self, *_: object) -> None:
        _core.switch_activity(self._rows, self._is_open, "FORWARD")
        self._is_open = True

    def after_forward(self, *_: object) -> None:
        was_open, self._is_open = self._is_open, torch.is_grad_enabled()
        _core.switch_activity(self._rows, was_open, "GRADIENT COMPT." if self._is_open else "")

    def close(self, *_: object) -> None:
        _core.switch_activity(self._rows, self._is_open, "")
        self._is_open = False
