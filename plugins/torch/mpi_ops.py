"""The operations on tensors, under Horovod's and BlueFog's module name."""

from shoal._common.api import *  # noqa: F403
from shoal._gossip.api import *  # noqa: F403
from shoal.torch._autograd import allgather as allgather
from shoal.torch._autograd import allreduce as allreduce
from shoal.torch._autograd import broadcast as broadcast
from shoal.torch._capabilities import *  # noqa: F403
from shoal.torch._tensors import collectives as _collectives

allreduce_ = _collectives.allreduce_
allreduce_async = allreduce_nonblocking = _collectives.allreduce_async
allreduce_async_ = allreduce_nonblocking_ = _collectives.allreduce_async_
broadcast_ = _collectives.broadcast_
broadcast_async = broadcast_nonblocking = _collectives.broadcast_async
broadcast_async_ = broadcast_nonblocking_ = _collectives.broadcast_async_
allgather_async = allgather_nonblocking = _collectives.allgather_async
