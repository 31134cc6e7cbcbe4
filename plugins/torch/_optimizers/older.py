"""BlueFog's older names for `DistributedAdaptWithCombineOptimizer`."""

import warnings
from collections.abc import Callable

from torch.optim import Optimizer

from shoal.torch._optimizers.arguments import Models
from shoal.torch._optimizers.averaging import (
    Averaging,
    CommunicationType,
    DistributedAdaptWithCombineOptimizer,
)


def _older_form(kind: CommunicationType) -> Callable[..., Averaging]:
    def wrap(
        optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
    ) -> Averaging:
        message = f"use DistributedAdaptWithCombineOptimizer with {kind}"
        warnings.warn(message, PendingDeprecationWarning, stacklevel=2)
        return DistributedAdaptWithCombineOptimizer(
            optimizer, model, kind, num_steps_per_communication
        )

    return wrap


DistributedAllreduceOptimizer = _older_form(CommunicationType.allreduce)
DistributedNeighborAllreduceOptimizer = _older_form(CommunicationType.neighbor_allreduce)
DistributedHierarchicalNeighborAllreduceOptimizer = _older_form(
    CommunicationType.hierarchical_neighbor_allreduce
)
