"""Shows each parameter's forward and backward pass in the timeline."""

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal.runtime import _core


class PassTracer:
    def __init__(self, models: list[nn.Module]) -> None:
        self._is_open: set[str] = set()
        self._registrations: list[RemovableHandle] = []
        for model in models:
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    self._trace(model.get_submodule(name.rpartition(".")[0]), parameter, name)

    def remove(self) -> None:
        while self._registrations:
            self._registrations.pop().remove()
        for name in list(self._is_open):
            self._switch(name, None)

    def _trace(self, layer: nn.Module, parameter: Tensor, name: str) -> None:
        def after_forward(*_: object) -> None:
            self._switch(name, "GRADIENT COMPT." if torch.is_grad_enabled() else None)

        self._registrations += [
            layer.register_forward_pre_hook(lambda *_: self._switch(name, "FORWARD")),
            layer.register_forward_hook(after_forward),
            parameter.register_hook(lambda _: self._switch(name, None)),
        ]

    def _switch(self, name: str, activity: str | None) -> None:
        if name in self._is_open:
            self._is_open.remove(name)
            _core.end_activity(name)
        if activity:
            self._is_open.add(name)
            _core.begin_activity(name, activity)
