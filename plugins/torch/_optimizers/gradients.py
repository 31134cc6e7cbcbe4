"""Any torch optimizer, stepping on gradients that are reduced over all ranks."""

import math
from collections.abc import Iterable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from shoal._collectives.ops import Adasum, Average, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal.torch._compression import Compression, Compressor, Quantizer
from shoal.torch._optimizers import base
from shoal.torch._optimizers.adasum import Merging
from shoal.torch._optimizers.arguments import (
    Models,
    checked_passes,
    names_of,
    read_models,
    require_plain,
)
from shoal.torch._optimizers.reducing import Reducing
from shoal.torch._optimizers.reduction import MeanOfCopies, Reduction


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
    is_plain_sum = op in (Average, Sum) and process_set is global_process_set
    if isinstance(compression, Quantizer) and not is_plain_sum:
        raise ValueError(f"Compression.{compression} needs op=Average or Sum, over all ranks")
    passes = checked_passes(backward_passes_per_step, "backward_passes_per_step")
    models, names = names_of(optimizer, named_parameters)
    strategy = Reduction(
        passes, compression, op, gradient_predivide_factor, sparse_as_dense, process_set
    )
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
    if backward_passes_per_step is not None:
        num_steps_per_communication = backward_passes_per_step
    passes = checked_passes(num_steps_per_communication, "num_steps_per_communication")
    models, names = read_models(optimizer, model)
    return Reducing.around(optimizer, names, MeanOfCopies(passes), models)


def _check_groups(groups: Any) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(each, list | tuple) for each in groups):
        raise ValueError("groups must be a number above zero, or a list of lists of parameters")
    members = [member for each in groups for member in each]
    if not all(isinstance(each, Tensor) for each in members) or len(set(members)) < len(members):
        raise ValueError("groups must hold only parameters, each once")
