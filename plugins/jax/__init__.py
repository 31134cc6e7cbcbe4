"""Shoal for JAX. Importing this does not import torch."""

from shoal._frameworks import require as _require

_require("jax", "jax")

from shoal import numpy as _numpy
from shoal.common.topology_util import *  # noqa: F403
from shoal.jax import elastic as elastic
from shoal.jax._lifetimes import watched as _watched
from shoal.jax._operations import allgather as allgather
from shoal.jax._operations import allreduce as allreduce
from shoal.jax._operations import alltoall as alltoall
from shoal.jax._operations import broadcast as broadcast
from shoal.jax._operations import broadcast_parameters as broadcast_parameters
from shoal.jax._operations import neighbor_allreduce as neighbor_allreduce
from shoal.jax._operations import reducescatter as reducescatter
from shoal.jax._optimizer import DistributedOptimizer as DistributedOptimizer
from shoal.numpy._basics import *  # noqa: F403

rank = _watched(_numpy.rank)
size = _watched(_numpy.size)
local_size = _watched(_numpy.local_size)
cross_rank = _watched(_numpy.cross_rank)
cross_size = _watched(_numpy.cross_size)
in_neighbor_ranks = _watched(_numpy.in_neighbor_ranks)
out_neighbor_ranks = _watched(_numpy.out_neighbor_ranks)
load_topology = _numpy.load_topology
set_topology = _numpy.set_topology
