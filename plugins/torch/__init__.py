"""Shoal for PyTorch. A Horovod script uses it as `import shoal.torch as hvd`."""

from shoal._common.api import *  # noqa: F403
from shoal.common.topology_util import *  # noqa: F403
from shoal.torch import elastic as elastic
from shoal.torch._autograd import allgather as allgather
from shoal.torch._autograd import allreduce as allreduce
from shoal.torch._autograd import broadcast as broadcast
from shoal.torch._compression import Compression as Compression
from shoal.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from shoal.torch._state import broadcast_optimizer_state as broadcast_optimizer_state
from shoal.torch._state import broadcast_parameters as broadcast_parameters
from shoal.torch._tensors import collectives as _collectives
from shoal.torch.topology_util import *  # noqa: F403

allreduce_ = _collectives.allreduce_
allreduce_async = allreduce_nonblocking = _collectives.allreduce_async
allreduce_async_ = allreduce_nonblocking_ = _collectives.allreduce_async_
broadcast_ = _collectives.broadcast_
broadcast_async = broadcast_nonblocking = _collectives.broadcast_async
broadcast_async_ = broadcast_nonblocking_ = _collectives.broadcast_async_
allgather_async = allgather_nonblocking = _collectives.allgather_async
