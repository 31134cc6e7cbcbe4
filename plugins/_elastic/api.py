"""The elastic names that the plugins for NumPy, JAX and Keras export unchanged."""

from shoal._data.samplers import ElasticSampler as ElasticSampler
from shoal._data.samplers import GlobalBatchSampler as GlobalBatchSampler
from shoal._data.stream import GlobalBatchStream as GlobalBatchStream
from shoal._elastic.delays import expect_delay as expect_delay
from shoal._elastic.loop import run as run
from shoal._elastic.object_state import ObjectState as ObjectState
from shoal._elastic.state import State as State
from shoal.runtime.base.errors import HostsUpdatedInterrupt as HostsUpdatedInterrupt
from shoal.runtime.base.errors import StateError as StateError
