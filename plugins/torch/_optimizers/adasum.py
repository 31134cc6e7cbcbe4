"""An optimizer whose ranks each step alone, and then merge their steps by Adasum."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shoal._collectives.ops import Adasum
from shoal.torch import _internals
from shoal.torch._autograd import grouped_allreduce
from shoal.torch._optimizers import base
from shoal.torch._optimizers.arguments import checked_passes, parameters_of
from shoal.torch._optimizers.reduction import Reduction


class Merging(base.Wrapper):
    _strategy: Reduction

    def synchronize(self) -> None:
        """Does nothing: the gradients stay each rank's own."""

    def skip_synchronize(self) -> NoReturn:
        raise AssertionError("with op=Adasum, step() must communicate; clip, and then just call it")

    def set_backward_passes_per_step(self, passes: int) -> None:
        checked_passes(passes, "backward_passes_per_step")

    @_internals.runs_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        self._wake_if_copied()
        if self._is_dormant:
            return self._step_locally(closure, options, *arguments)
        strategy = self._strategy
        parameters = [each for each, _ in parameters_of(self) if each.requires_grad]
        before = [each.detach().clone() for each in parameters]
        loss = self._step_locally(closure, options, *arguments)
        with torch.no_grad():
            steps = [new - old for new, old in zip(parameters, before, strict=True)]
            how = {"op": Adasum, "process_set": strategy.process_set}
            if steps and strategy.process_set.included() is not False:
                steps = grouped_allreduce(steps, None, "steps", strategy.compression, **how)  # type: ignore[arg-type]
            for parameter, old, step in zip(parameters, before, steps, strict=True):
                torch.add(old, step, out=parameter)
        return loss

    def _hook(self, parameter: Tensor, name: str) -> None:
        pass
