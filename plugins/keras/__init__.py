"""Shoal for Keras 3, on any of its backends: `import shoal.keras as hvd` in a Horovod script."""

from shoal._frameworks import require as _require

_require("keras", "keras", ", and set KERAS_BACKEND to a backend that you have")

from shoal.keras import callbacks as callbacks
from shoal.keras import elastic as elastic
from shoal.keras._backend import backend as _backend
from shoal.keras._operations import allgather as allgather
from shoal.keras._operations import allreduce as allreduce
from shoal.keras._operations import broadcast as broadcast
from shoal.keras._operations import broadcast_variables as broadcast_variables
from shoal.keras._operations import reducescatter as reducescatter
from shoal.keras._optimizer import Compression as Compression
from shoal.keras._optimizer import DistributedOptimizer as DistributedOptimizer
from shoal.keras._optimizer import PartialDistributedOptimizer as PartialDistributedOptimizer
from shoal.keras._optimizer import load_model as load_model
from shoal.numpy._basics import *  # noqa: F403

rank = _backend.facts.rank
size = _backend.facts.size
local_size = _backend.facts.local_size
cross_rank = _backend.facts.cross_rank
cross_size = _backend.facts.cross_size
