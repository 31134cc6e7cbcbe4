"""Any torch optimizer, stepping on gradients that are reduced over all ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._common.ops import Adasum, Average
from shoal._common.process_sets import ProcessSet, global_process_set
from shoal.torch._compression import Compression, Compressor
from shoal.torch._optimizers import base
from shoal.torch._optimizers.adasum import Merging
from shoal.torch._optimizers.arguments import (
    Models,
    checked_passes,
    names_of,
    read_models,
    require_plain,
)
from shoal.torch._optimizers.base import SYNCHRONIZE_FIRST, Wrapper
from shoal.torch._optimizers.compiling import split_compiled_backward
from shoal.torch._optimizers.reduction import MeanOfCopies, Reduction, sparse_weights_of
from shoal.torch._tensors import collectives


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
        self._strategy.passes_per_step = checked_passes(passes, "backward_passes_per_step")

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
            among = self._strategy.process_set
            if isinstance(self, torch.optim.LBFGS) and among.included():
                # Its line search must take the same decisions on every rank.
                return collectives.allreduce(
                    torch.as_tensor(loss).detach(), op=self._strategy.op, process_set=among
                )
            return loss

        return run


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Reducing:
    """Returns an optimizer of the same class that steps on gradients reduced over all ranks.

    It shares the given one's parameter groups and state. Each gradient is reduced in the background
    once `backward_passes_per_step` passes have added to it. `named_parameters` puts the model's own
    names into warnings and errors. With `gradient_predivide_factor`, gradients are divided by it
    before they are summed, and multiplied by it afterwards. Ranks outside `process_set` step alone.
    Groups are only checked, since the queue fuses whichever gradients are ready.
    """
    _check_groups(num_groups or None if groups is None else groups)
    require_plain(optimizer)
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError("gradient_predivide_factor must be above zero")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    passes = checked_passes(backward_passes_per_step, "backward_passes_per_step")
    models, names = names_of(optimizer, named_parameters)
    strategy = Reduction(
        passes, compression, op, gradient_predivide_factor, sparse_as_dense, process_set
    )
    strategy.sparse_weights = sparse_weights_of(models)
    if op == Adasum and base.has_peers():
        return cast(Reducing, Merging.around(optimizer, names, strategy, models))
    return Reducing.around(optimizer, names, strategy, models)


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
    passes = checked_passes(given, "num_steps_per_communication")
    models, names = read_models(optimizer, model)
    return Reducing.around(
        optimizer, names, MeanOfCopies(passes, sparse_weights=sparse_weights_of(models)), models
    )


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(each, list | tuple) for each in groups):
        raise ValueError("groups must be a number above zero, or a list of lists of parameters")
    members = [member for each in groups for member in each]
    if not all(isinstance(each, Tensor) for each in members) or len(set(members)) < len(members):
        raise ValueError("groups must hold only parameters, each once")
