"""Any torch optimizer, stepping on gradients that are reduced over all ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._common import session
from shoal._common.ops import Average
from shoal.torch._compression import Compression, Compressor
from shoal.torch._optimizers import base
from shoal.torch._optimizers.base import SYNCHRONIZE_FIRST, ExtraPassWarning, Models, Wrapper
from shoal.torch._optimizers.compiling import split_compiled_backward
from shoal.torch._optimizers.hooks import Finish, Strategy
from shoal.torch._tensors import collectives


class Reduction(Strategy):
    """Reduces each gradient in place, where autograd left it. A missing one counts as zeros."""

    def __init__(self, passes: int, compression: Compressor, op: int, predivide: float) -> None:
        super().__init__(passes)
        self.op = op
        self._compression = compression
        self._factors = (1 / predivide, predivide)
        # Each gradient is kept until its successor exists. If zero_grad() freed them all at once,
        # malloc would return the memory to the kernel, and faulting it in again takes longer than
        # reducing it.
        self._previous: dict[str, Tensor] = {}

    def start(self, parameter: Tensor, name: str) -> Finish:
        gradient = _dense_gradient(parameter, name)
        data, context = self._compression.compress(gradient)
        handle = collectives.allreduce_async_(data, None, name, self.op, *self._factors)
        version = gradient._version
        if gradient.is_cpu:
            self._previous[name] = gradient

        def finish() -> None:
            reduced = session.queue.wait(handle)
            if gradient._version != version:
                raise AssertionError(
                    f"the gradient of {name} was changed while it was being reduced. "
                    + SYNCHRONIZE_FIRST
                )
            result = self._compression.decompress(reduced, context)
            if result is not gradient:
                gradient.detach().copy_(result)
            parameter.grad = gradient

        return finish

    def on_extra_pass(self, name: str) -> None:
        raise AssertionError(
            f"the gradient of {name} was computed more than backward_passes_per_step "
            f"({self.passes_per_step}) times before step(). Raise that number to accumulate "
            "gradients. If checkpointed segments share this parameter, checkpoint with "
            "use_reentrant=False"
        )


class _MeanOfCopies(ExtraPassWarning, Reduction):
    """BlueFog lets a pass too many go by, so autograd must not find the data that is in flight."""

    def start(self, parameter: Tensor, name: str) -> Finish:
        gradient = _dense_gradient(parameter, name)
        handle = collectives.allreduce_async_(gradient.detach().clone(), None, name)

        def finish() -> None:
            parameter.grad = session.queue.wait(handle)

        return finish


class Reducing(Wrapper):
    _strategy: Reduction

    def synchronize(self) -> None:
        """Finishes reducing every gradient into `.grad`. Missing ones count as zeros."""
        self._hook_new_parameters()
        for hook in self._hooks.values():
            hook.start()
        self._finish_communication()
        self._synchronized = True

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._strategy.passes_per_step = base.checked_passes(passes, "backward_passes_per_step")

    @base.runs_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Reduces the gradients, after the closure if there is one, and steps."""
        if closure is None:
            self._synchronize_for_step()
        elif not self._skipping:
            closure = self._then_synchronize(closure)
        return self._step_locally(closure, options)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        self._refuse_while_reducing("zero_grad() was called after backward() but before step()")
        self._finish_communication()
        self._synchronized = False
        super().zero_grad(*arguments, **options)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step reads this first. Its unscaling is the one write that leaves no trace."""
        self._refuse_while_reducing("GradScaler.step() was called")
        return bool(vars(self).get("_step_supports_amp_scaling"))

    def _hook(self, parameter: Tensor, name: str) -> None:
        super()._hook(parameter, name)
        split_compiled_backward()

    def _expect_micro_batches(self, count: int) -> None:
        self._strategy.passes_per_step = max(1, count)

    def _refuse_while_reducing(self, mistake: str) -> None:
        if self._is_in_flight():
            raise AssertionError(
                f"{mistake}, while gradients are being reduced. {SYNCHRONIZE_FIRST}"
            )

    def _then_synchronize(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self.synchronize()
            if isinstance(self, torch.optim.LBFGS):
                # Its line search must take the same decisions on every rank.
                return collectives.allreduce(torch.as_tensor(loss).detach(), op=self._strategy.op)
            return loss

        return run


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
) -> Reducing:
    """Returns an optimizer of the same class that steps on gradients reduced over all ranks.

    It shares the given one's parameter groups and state. Each gradient is reduced in the background
    once `backward_passes_per_step` passes have added to it. `named_parameters` puts the model's own
    names into warnings and errors. With `gradient_predivide_factor`, gradients are divided by it
    before they are summed, and multiplied by it afterwards.
    """
    base.require_plain(optimizer)
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError("gradient_predivide_factor must be above zero")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    passes = base.checked_passes(backward_passes_per_step, "backward_passes_per_step")
    if named_parameters is None:
        names = dict(base.parameters_of(optimizer))
    else:
        names = base.names_from(optimizer, named_parameters, "named_parameters")
    strategy = Reduction(passes, compression, op, gradient_predivide_factor)
    return Reducing.around(optimizer, names, strategy)


def DistributedGradientAllreduceOptimizer(
    optimizer: Optimizer,
    model: Models,
    num_steps_per_communication: int = 1,
    *,
    backward_passes_per_step: int | None = None,
) -> Reducing:
    """BlueFog's form of `DistributedOptimizer`. The last argument is the third's older name."""
    given = (
        num_steps_per_communication
        if backward_passes_per_step is None
        else backward_passes_per_step
    )
    passes = base.checked_passes(given, "num_steps_per_communication")
    models, names = base.read_models(optimizer, model)
    return Reducing.around(
        optimizer, names, _MeanOfCopies(passes, Compression.none, Average, 1.0), models
    )


def _dense_gradient(parameter: Tensor, name: str) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if parameter.grad.is_sparse:
        raise ValueError(f"the gradient of {name} is sparse, which is not supported")
    return parameter.grad
