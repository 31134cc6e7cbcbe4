"""Under Horovod's module name."""

from shoal._collectives.objects import allgather_object, broadcast_object
from shoal.torch._state import broadcast_optimizer_state, broadcast_parameters

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]
