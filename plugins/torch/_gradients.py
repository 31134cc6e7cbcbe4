"""Reduces each parameter's gradient as soon as backward has produced it."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shoal._common import session
from shoal.torch._compression import Compressor
from shoal.torch._tensors import collectives

SYNCHRONIZE_FIRST = (
    "To clip or unscale gradients, call optimizer.synchronize() first, and then step inside "
    "`with optimizer.skip_synchronize():`"
)


@dataclass
class Recipe:
    """How one optimizer has its gradients reduced."""

    compression: Compressor
    op: int
    prescale: float
    postscale: float
    passes_per_step: int


@dataclass
class _InFlight:
    handle: int
    gradient: Tensor
    version: int
    context: Any


class GradientHook:
    """The reduction of one parameter's gradient, in place, where autograd left it.

    Optimizers that share a parameter share its hook, and the newest one's recipe holds. The hook is
    removed when the last of them goes.
    """

    def __init__(self, parameter: Tensor, name: str, recipe: Recipe) -> None:
        self.recipe = recipe
        self._parameter = parameter
        self._name = name
        self._passes = 0
        self._in_flight: _InFlight | None = None
        self._previous: Tensor | None = None

        on_gradient = weakref.WeakMethod(self._on_gradient)

        def hook(_: Tensor) -> None:
            if method := on_gradient():
                method()

        registration = parameter.register_post_accumulate_grad_hook(hook)
        weakref.finalize(self, registration.remove)

    @staticmethod
    def of(parameter: Tensor, name: str, recipe: Recipe) -> "GradientHook":
        # A parameter keeps its first name, so that ranks agree whenever each collects its garbage.
        if parameter not in _known:
            # Two models in one script, such as a GAN's, often have parameters of the same name.
            _name_uses[name] += 1
            suffix = f" ({_name_uses[name]})" if _name_uses[name] > 1 else ""
            _known[parameter] = (name + suffix, lambda: None)
        name, existing = _known[parameter]
        hook: GradientHook = existing() or GradientHook(parameter, name, recipe)
        _known[parameter] = (name, weakref.ref(hook))
        hook.recipe = recipe
        return hook

    @property
    def is_in_flight(self) -> bool:
        return self._in_flight is not None

    def start(self) -> None:
        """Does nothing if the reduction has begun. A missing gradient counts as zeros."""
        parameter, recipe = self._parameter, self.recipe
        if self._in_flight or not parameter.requires_grad:
            return
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad
        if gradient.is_sparse:
            raise ValueError(f"the gradient of {self._name} is sparse, which is not supported")
        data, context = recipe.compression.compress(gradient)
        handle = collectives.allreduce_async_(
            data, None, self._name, recipe.op, recipe.prescale, recipe.postscale
        )
        self._in_flight = _InFlight(handle, gradient, gradient._version, context)
        # Each gradient is kept until its successor exists. If zero_grad() freed them all at once,
        # malloc would return the memory to the kernel, and faulting it in again takes longer than
        # reducing it.
        self._previous = gradient if gradient.is_cpu else None

    def finish(self) -> None:
        """Waits for the reduction, if there is one, and starts counting passes anew."""
        self._passes = 0
        if (flight := self._in_flight) is None:
            return
        try:
            reduced = session.queue.wait(flight.handle)
        except Exception:
            self._in_flight = None
            raise
        self._in_flight = None
        if flight.gradient._version != flight.version:
            raise AssertionError(
                f"the gradient of {self._name} was changed while it was being reduced. "
                + SYNCHRONIZE_FIRST
            )
        result = self.recipe.compression.decompress(reduced, flight.context)
        if result is not flight.gradient:
            flight.gradient.detach().copy_(result)
        self._parameter.grad = flight.gradient

    def forget(self) -> None:
        self._passes, self._in_flight = 0, None

    def _on_gradient(self) -> None:
        if self._in_flight:
            raise AssertionError(
                f"the gradient of {self._name} was computed more than backward_passes_per_step "
                f"({self.recipe.passes_per_step}) times before step(). Raise that number to "
                "accumulate gradients. If checkpointed segments share this parameter, checkpoint "
                "with use_reentrant=False"
            )
        self._passes += 1
        if self._passes >= self.recipe.passes_per_step and session.has_joined():
            self.start()


def forget_reductions() -> None:
    """Call this in a new generation, where the old handles mean nothing."""
    for _, reference in list(_known.values()):
        if hook := reference():
            hook.forget()


# Each parameter's name, and a weak reference to its hook.
_known = WeakIdKeyDictionary()
_name_uses: Counter[str] = Counter()
