"""Training that goes on while workers and machines come and go."""

from shoal.runtime.base.errors import HostsUpdatedInterrupt, StateError
from shoal.torch.elastic._base import State
from shoal.torch.elastic._object_state import ObjectState
from shoal.torch.elastic._run import run
from shoal.torch.elastic._samplers import ElasticSampler, GlobalBatchSampler
from shoal.torch.elastic.state import TorchState

__all__ = [
    "ElasticSampler",
    "GlobalBatchSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateError",
    "TorchState",
    "run",
]
