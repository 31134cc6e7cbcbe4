"""Shoal's operations for NumPy arrays. Importing this does not import torch."""

from shoal._collectives.api import *  # noqa: F403
from shoal._collectives.collectives import Collectives as _Collectives
from shoal._decentralized.api import *  # noqa: F403
from shoal._joining import init as init
from shoal.common.topology_util import *  # noqa: F403
from shoal.numpy import elastic as elastic
from shoal.numpy._arrays import Arrays as _Arrays

_collectives = _Collectives(_Arrays())

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = allreduce_nonblocking = _collectives.allreduce_async
allreduce_async_ = allreduce_nonblocking_ = _collectives.allreduce_async_
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = broadcast_nonblocking = _collectives.broadcast_async
broadcast_async_ = broadcast_nonblocking_ = _collectives.broadcast_async_
allgather = _collectives.allgather
allgather_async = allgather_nonblocking = _collectives.allgather_async
