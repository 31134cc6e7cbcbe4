"""Parameter-server training, with the tables in the daemons."""

from shoal.torch.ps._embedding import Embedding
from shoal.torch.ps._export import export
from shoal.torch.ps._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "Embedding", "export"]
