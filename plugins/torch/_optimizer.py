"""`DistributedOptimizer`: any torch optimizer, stepping on gradients reduced over all ranks."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._common import session
from shoal._common.ops import Average
from shoal.torch._compile import split_compiled_backward
from shoal.torch._compression import Compression, Compressor
from shoal.torch._gradients import SYNCHRONIZE_FIRST, GradientHook, Recipe
from shoal.torch._tensors import collectives


class _Distributed(Optimizer):
    """Mixed in before the user's optimizer class."""

    def _adopt(self, optimizer: Optimizer, names: dict[Tensor, str], recipe: Recipe) -> None:
        # A scheduler puts its own `step`, bound to the old optimizer, into the instance.
        vars(self).update({key: value for key, value in vars(optimizer).items() if key != "step"})
        self._wrapped = optimizer
        self._parameter_names = names
        self._recipe = recipe
        self._gradient_hooks: dict[Tensor, GradientHook] = {}
        self._synchronized = False
        self._skipping = False
        self._warned = False
        self._hook_new_parameters()

    def synchronize(self) -> None:
        """Finishes reducing every gradient into `.grad`. Missing ones count as zeros."""
        self._hook_new_parameters()
        for hook in self._gradient_hooks.values():
            hook.start()
        self._finish_reductions()
        self._synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this, `step` does not reduce. Use it after `synchronize`."""
        earlier, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = earlier

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._recipe.passes_per_step = _checked_passes(passes)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Reduces the gradients, after the closure if there is one, and steps."""
        if self._skipping:
            pass
        elif closure is not None:
            closure = self._then_synchronize(closure)
        else:
            if self._synchronized and not self._warned:
                self._warned = True
                warnings.warn(
                    "optimizer.step() called without optimizer.skip_synchronize() after "
                    "optimizer.synchronize(), so the gradients are reduced twice",
                    stacklevel=2,
                )
            self.synchronize()
        # A scheduler that was made before the wrapping looks for this on the old optimizer.
        vars(self._wrapped)["_opt_called"] = True
        base_step = cast(Callable[..., Any], super().step)
        loss = base_step(**options) if closure is None else base_step(closure, **options)
        self._synchronized = False
        return loss

    # Tells torch not to wrap this method: the base class's `step` runs the step hooks already.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._refuse_while_reducing("zero_grad() was called after backward() but before step()")
        self._finish_reductions()
        self._synchronized = False
        super().zero_grad(*arguments, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._finish_reductions()
        self._synchronized = False
        super().load_state_dict(state_dict)
        # Loading replaces both, and a scheduler may still hold the old optimizer.
        self._wrapped.state, self._wrapped.param_groups = self.state, self.param_groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step reads this first. Its unscaling is the one write that leaves no trace."""
        self._refuse_while_reducing("GradScaler.step() was called")
        return bool(vars(self).get("_step_supports_amp_scaling"))

    def _refuse_while_reducing(self, mistake: str) -> None:
        if any(hook.is_in_flight for hook in self._gradient_hooks.values()):
            raise AssertionError(
                f"{mistake}, while gradients are being reduced. {SYNCHRONIZE_FIRST}"
            )

    def _then_synchronize(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self.synchronize()
            if isinstance(self, torch.optim.LBFGS):
                # Its line search must take the same decisions on every rank.
                return collectives.allreduce(torch.as_tensor(loss).detach(), op=self._recipe.op)
            return loss

        return run

    def _finish_reductions(self) -> None:
        """Raises the first error only when nothing is in flight, so that training can go on."""
        errors = []
        for hook in self._gradient_hooks.values():
            try:
                hook.finish()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _hook_new_parameters(self) -> None:
        """Parameters may be unfrozen or added at any time."""
        if session.size() == 1 and not session.is_elastic():
            return
        for parameter, default_name in _parameters(self):
            if parameter.requires_grad and parameter not in self._gradient_hooks:
                name = self._parameter_names.setdefault(parameter, default_name)
                self._gradient_hooks[parameter] = GradientHook.of(parameter, name, self._recipe)


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
) -> _Distributed:
    """Returns an optimizer of the same class that steps on gradients reduced over all ranks.

    It shares the given one's parameter groups and state. Each gradient is reduced in the background
    once `backward_passes_per_step` passes have added to it. `named_parameters` puts the model's own
    names into warnings and errors. With `gradient_predivide_factor`, gradients are divided by it
    before they are summed, and multiplied by it afterwards.
    """
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, _Distributed):
        raise ValueError("optimizer must be a torch optimizer that is not distributed yet")
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError("gradient_predivide_factor must be above zero")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    recipe = Recipe(
        compression=compression,
        op=op,
        prescale=1 / gradient_predivide_factor,
        postscale=gradient_predivide_factor,
        passes_per_step=_checked_passes(backward_passes_per_step),
    )
    base = type(optimizer)
    subclass = type(base.__name__, (_Distributed, base), {"__module__": base.__module__})
    distributed: _Distributed = object.__new__(subclass)
    distributed._adopt(optimizer, _names(optimizer, named_parameters), recipe)
    if session.size() > 1 or session.is_elastic():
        split_compiled_backward()
    return distributed


def recipe_of(optimizer: Optimizer) -> Recipe:
    if not isinstance(optimizer, _Distributed):
        raise ValueError("the optimizer must be one that DistributedOptimizer returned")
    return optimizer._recipe


def _parameters(optimizer: Optimizer) -> Iterator[tuple[Tensor, str]]:
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            yield parameter, f"allreduce.noname.{number}.{index}"


def _names(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    if named is None:
        return dict(_parameters(optimizer))
    by_name: dict[str, Tensor] = {}
    for pair in named:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ValueError("named_parameters must yield (name, parameter) tuples")
        if pair[0] in by_name:
            raise ValueError(f"named_parameters has the name {pair[0]!r} twice")
        by_name[pair[0]] = pair[1]
    names = {parameter: name for name, parameter in by_name.items()}
    for parameter, _ in _parameters(optimizer):
        if parameter not in names:
            raise ValueError(
                f"named_parameters lacks an optimized parameter of shape {tuple(parameter.shape)}"
            )
    return names


def _checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(
            f"backward_passes_per_step must be a whole number above zero, not {passes}"
        )
    return passes
