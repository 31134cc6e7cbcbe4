"""Shoal for PyTorch: `import shoal.torch as hvd` in a Horovod script, or `as bf` in BlueFog's."""

from shoal.common.topology_util import *  # noqa: F403
from shoal.torch import _steps as _steps
from shoal.torch import elastic as elastic
from shoal.torch._compression import Compression as Compression
from shoal.torch._diloco.optimizer import DiLoCoOptimizer as DiLoCoOptimizer
from shoal.torch._optimizers.gradients import DistributedOptimizer as DistributedOptimizer
from shoal.torch._optimizers.sharded import ShardedOptimizer as ShardedOptimizer
from shoal.torch._quantized import compression_hook as compression_hook
from shoal.torch.mpi_ops import *  # noqa: F403
from shoal.torch.optimizers import *  # noqa: F403
from shoal.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm
from shoal.torch.topology_util import *  # noqa: F403
from shoal.torch.utility import *  # noqa: F403
