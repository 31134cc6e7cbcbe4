"""Under Horovod's module name."""

from shoal.torch.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
