"""Takes the state of torch's PowerSGD hooks through a resize.

Its residuals are large, and cancel only when all ranks' are added. Without a lost rank's, the
others' would be a huge false gradient. So all are dropped, which loses only their small mean.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shoal._collectives import session
from shoal._collectives.ops import Max

Hook = Callable[[Any, Any], Any]

# A new reducer lays its buckets out again after its first step, and the state goes by bucket.
_PLAIN_STEPS = 2


def renewed(hook: Hook, state: Any) -> Hook:
    """Any other hook is returned as it is."""
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    if not (module and isinstance(state, module.PowerSGDState)):
        return hook
    for each in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
        each.clear()
    state.rng.seed(session.generation() % 2**32)
    has_agreed = False

    def agree_first(state: Any, bucket: Any) -> Any:
        """The count decides which collectives it calls, and a newcomer's is 0."""
        nonlocal has_agreed
        if not has_agreed:
            count, has_agreed = np.array([state.iter]), True
            session.queue.allreduce(count, count, Max, 1.0, 1.0, "PowerSGD", None, None, True)
            state.iter = min(int(count[0]), state.start_powerSGD_iter - _PLAIN_STEPS)
        return hook(state, bucket)

    return agree_first
