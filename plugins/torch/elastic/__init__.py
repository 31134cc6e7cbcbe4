"""Training that goes on while workers and machines come and go."""

from shoal._attach import attach
from shoal._elastic.delays import expect_delay
from shoal._elastic.loop import run
from shoal._elastic.object_state import ObjectState
from shoal._elastic.state import State
from shoal.runtime.base.errors import HostsUpdatedInterrupt, StateError
from shoal.torch.elastic._samplers import ElasticSampler, GlobalBatchSampler
from shoal.torch.elastic._stream import GlobalBatchStream
from shoal.torch.elastic.state import TorchState

__all__ = [
    "ElasticSampler",
    "GlobalBatchSampler",
    "GlobalBatchStream",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateError",
    "TorchState",
    "attach",
    "expect_delay",
    "run",
]
