"""Ways to give all ranks one model, under BlueFog's module name."""

from shoal.torch._state import allreduce_parameters, broadcast_optimizer_state, broadcast_parameters

__all__ = ["allreduce_parameters", "broadcast_optimizer_state", "broadcast_parameters"]
