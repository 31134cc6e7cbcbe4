"""Under Horovod's module name."""

from shoal.torch._optimizers.gradients import DistributedOptimizer

__all__ = ["DistributedOptimizer"]
