"""Starts each parameter's communication as soon as a forward or backward pass allows it."""

import copy
import functools
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal._collectives import naming, session
from shoal.torch import _internals
from shoal.torch._optimizers.meter import Meter

# Waits for a parameter's communication, and puts the result in its place.
Finish = Callable[[], None]


class Strategy(ABC):
    """What one optimizer communicates, and after which passes."""

    # If not, a parameter's gradient counts as its pass.
    follows_forward = False
    # If not, the count goes on through local steps and their `zero_grad`.
    forgets_cleared_passes = False
    # A sampler turns this off for all but a step's last micro-batch.
    is_counting = True
    # torch's number for the latest backward pass.
    backward_id = -1
    # Set during an iteration that is sampled.
    meter: Meter | None = None

    def __init__(self, passes_per_step: int) -> None:
        self.passes_per_step = passes_per_step

    @abstractmethod
    def start(self, parameter: Tensor, name: str) -> Finish: ...

    @abstractmethod
    def on_extra_pass(self, name: str) -> None:
        """A pass has come while the parameter's communication is under way."""

    def before_backward(self, hook: "ParameterHook") -> None:  # noqa: B027
        """That hook has the first gradient of a backward pass, which is about to count."""

    def before_start(self, hook: "ParameterHook") -> None:  # noqa: B027
        """That hook has had the last pass that it waited for."""

    def blank(self) -> Self:
        """A copy with the settings alone, for a copy of the optimizer."""
        twin = copy.copy(self)
        twin.is_counting, twin.meter = True, None
        return twin

    def forget(self) -> None:  # noqa: B027
        """What was under way has ended, or been lost with its generation."""


class ExtraPassWarning:
    """BlueFog's answer to a pass too many. Its scripts filter on the first two words."""

    passes_per_step: int
    _has_warned = False

    def on_extra_pass(self, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Unexpected behavior: {name} has had more than num_steps_per_communication "
                f"({self.passes_per_step}) passes before step(). Raise that number to accumulate "
                "gradients, and evaluate under torch.no_grad()",
                stacklevel=2,
            )


class ParameterHook:
    """Counts one parameter's passes, and holds its communication while that is under way.

    Optimizers that share a parameter share its hook, and the newest one's strategy holds. The hook
    is removed when the last of them goes.
    """

    def __init__(self, parameter: Tensor, strategy: Strategy) -> None:
        self.strategy = strategy
        self.model: weakref.ref[nn.Module] | None = None
        self.parameter = parameter
        self.name = ""
        self.is_shared = False
        self.passes = 0
        # The tensor that those passes have added to.
        self._gradient: Tensor | None = None
        # Waits for the communication, while that is under way.
        self.in_flight: Finish | None = None
        self._listeners: list[Callable[[], None]] = []
        own, listeners = weakref.ref(self), self._listeners

        def on_gradient(_: Tensor) -> None:
            for listener in listeners:
                listener()
            if (hook := own()) and (meter := hook.strategy.meter):
                meter.note_gradient(hook.name)
            if hook and not hook.strategy.follows_forward:
                hook._count_gradient()

        registration = parameter.register_post_accumulate_grad_hook(on_gradient)
        weakref.finalize(self, registration.remove)

    @staticmethod
    def of(parameter: Tensor, name: str, strategy: Strategy) -> "ParameterHook":
        existing = _known[parameter]() if parameter in _known else None
        hook: ParameterHook = existing or ParameterHook(parameter, strategy)
        _known[parameter] = weakref.ref(hook)
        hook.name, hook.strategy = unique_name(parameter, name), strategy
        hook.is_shared = existing is not None
        return hook

    @property
    def has_new_gradient(self) -> bool:
        """Whether that of the earlier passes has been cleared, as a model's `zero_grad` does."""
        return self._gradient is not None and self.parameter.grad is not self._gradient

    def listen(self, listener: Callable[[], None]) -> Callable[[], None]:
        """To each gradient, which is cheaper than another hook of torch's. The result ends that."""
        self._listeners.append(listener)
        return functools.partial(self._listeners.remove, listener)

    def follow(self, model: nn.Module) -> None:
        """Makes that model's calls count as this parameter's forward passes."""
        self.model = weakref.ref(model)
        if not is_followed(model):
            model.register_forward_hook(_on_forward)
        _followers.setdefault(model, weakref.WeakKeyDictionary())[self] = None

    def count_pass(self) -> None:
        if not self.strategy.is_counting:
            return
        if self.in_flight:
            self.strategy.on_extra_pass(self.name)
        else:
            self.passes += 1
            if self.passes >= self.strategy.passes_per_step and session.has_joined():
                self.strategy.before_start(self)
                self.start()

    def start(self) -> None:
        """Does nothing if the communication has begun, or the parameter is frozen."""
        if not self.in_flight and self.parameter.requires_grad:
            if meter := self.strategy.meter:
                meter.note("communication")
            self.in_flight = self.strategy.start(self.parameter, self.name)

    def finish(self) -> None:
        """Waits for the communication, if there is any, and starts counting passes anew."""
        self.passes, self._gradient = 0, None
        try:
            if self.in_flight:
                self.in_flight()
        except Exception:
            self.in_flight = None
            raise
        self.in_flight = None  # After an interrupt it is still under way.

    def forget(self) -> None:
        self.passes, self._gradient, self.in_flight = 0, None, None

    def _count_gradient(self) -> None:
        strategy, backward_id = self.strategy, _internals.current_backward_id()
        if backward_id != strategy.backward_id:
            strategy.backward_id = backward_id
            strategy.before_backward(self)
        if self.passes and strategy.forgets_cleared_passes and self.has_new_gradient:
            self.passes = 0
        self._gradient = self.parameter.grad
        self.count_pass()


def unique_name(parameter: Tensor, name: str) -> str:
    """A parameter keeps its first name, so that ranks agree whenever each collects its garbage."""
    if parameter not in _names:
        # Two models in one script, such as a GAN's, often have parameters of the same name.
        uses = naming.count_use(name)
        _names[parameter] = f"{name} ({uses})" if uses > 1 else name
    return str(_names[parameter])


def is_followed(model: nn.Module) -> bool:
    """Also of a copy of a model whose forward passes have counted."""
    return _internals.has_forward_hook(model, _on_forward)


def finish_all(hooks: Iterable[ParameterHook]) -> None:
    """Raises the first error only when nothing is in flight, so that training can go on."""
    errors = []
    for hook in hooks:
        try:
            hook.finish()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _forget_communication() -> None:
    """In a new generation, the old handles mean nothing."""
    hooks = [hook for reference in list(_known.values()) if (hook := reference())]
    for hook in hooks:
        hook.forget()
    for strategy in dict.fromkeys(hook.strategy for hook in hooks):
        strategy.forget()


def _mark_names() -> Callable[[], None]:
    earlier = WeakIdKeyDictionary(_names)

    def rewind() -> None:
        _names.clear()
        _names.update(earlier)

    return rewind


@_internals.never_compiled
def _on_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    """A plain function, so that a model can be copied and pickled. A copy has no followers."""
    # A forward pass inside backward is a checkpoint's, and repeats one that has counted.
    if model.training and torch.is_grad_enabled() and not _internals.is_in_backward():
        for hook in list(_followers.get(model, ())):
            if hook.strategy.follows_forward and hook.model and hook.model() is model:
                hook.count_pass()


# For each parameter, its name and a weak reference to its hook.
_names = WeakIdKeyDictionary()
_known = WeakIdKeyDictionary()
# Each model's hooks, in order.
_followers = WeakIdKeyDictionary()
naming.markers.append(_mark_names)
session.after_rendezvous.append(_forget_communication)
