"""The operations on tensors, under Horovod's and BlueFog's module name."""

from shoal._collectives.api import *  # noqa: F403
from shoal._collectives.dealing import alltoall_async as alltoall_async
from shoal._collectives.dealing import reducescatter_async as reducescatter_async
from shoal._decentralized.api import *  # noqa: F403
from shoal._joining import init as init
from shoal.runtime._core import Kind as _Kind
from shoal.torch._autograd import allgather as allgather
from shoal.torch._autograd import allreduce as allreduce
from shoal.torch._autograd import alltoall as alltoall
from shoal.torch._autograd import broadcast as broadcast
from shoal.torch._autograd import grouped_allgather as grouped_allgather
from shoal.torch._autograd import grouped_allreduce as grouped_allreduce
from shoal.torch._autograd import grouped_reducescatter as grouped_reducescatter
from shoal.torch._autograd import reducescatter as reducescatter
from shoal.torch._capabilities import *  # noqa: F403
from shoal.torch._grouped import grouped_allgather_async as grouped_allgather_async
from shoal.torch._grouped import grouped_allreduce_ as grouped_allreduce_
from shoal.torch._grouped import grouped_allreduce_async as grouped_allreduce_async
from shoal.torch._grouped import grouped_allreduce_async_ as grouped_allreduce_async_
from shoal.torch._grouped import grouped_reducescatter_async as grouped_reducescatter_async
from shoal.torch._grouped import sparse_allreduce_async as sparse_allreduce_async
from shoal.torch._shortcuts import with_shortcut as _with_shortcut
from shoal.torch._tensors import collectives as _collectives

allreduce_ = _with_shortcut(_Kind.ALLREDUCE)(_collectives.allreduce_)
allreduce_async = allreduce_nonblocking = _collectives.allreduce_async
allreduce_async_ = allreduce_nonblocking_ = _collectives.allreduce_async_
broadcast_ = _with_shortcut(_Kind.BROADCAST)(_collectives.broadcast_)
broadcast_async = broadcast_nonblocking = _collectives.broadcast_async
broadcast_async_ = broadcast_nonblocking_ = _collectives.broadcast_async_
allgather_async = allgather_nonblocking = _collectives.allgather_async
