"""Under Horovod's module name."""

from shoal._elastic.object_state import ObjectState
from shoal._elastic.state import State

__all__ = ["ObjectState", "State"]
