"""NCCL, through torch.distributed, for CUDA tensors."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.runtime.engines import engine
from shoal.runtime.engines.store import DaemonStore

_OPS = {
    engine.AVERAGE: dist.ReduceOp.SUM,
    engine.SUM: dist.ReduceOp.SUM,
    engine.MIN: dist.ReduceOp.MIN,
    engine.MAX: dist.ReduceOp.MAX,
    engine.PRODUCT: dist.ReduceOp.PRODUCT,
}


class NcclEngine(engine.Engine):
    def __init__(self, store: DaemonStore, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._store = store
        self._group: Any = self._open_group()

    def _open_group(self) -> Any:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = timedelta(days=7)  # Shoal has its own stall warning and limit.
        return dist.ProcessGroupNCCL(self._store, self.rank, self.size, options)

    def allreduce(self, tensor: Tensor, op: int) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(_OPS[op])
        self._group.allreduce([tensor], options).wait()

    def allgather(self, tensor: Tensor) -> None:
        data = tensor.view(torch.uint8)
        self._group._allgather_base(data, data.view(self.size, -1)[self.rank]).wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([tensor.view(torch.uint8)], options).wait()

    def close(self) -> None:
        # An orderly shutdown would wait for ranks that may be gone.
        self.abort()
        self._store.close()

    def abort(self) -> None:
        self._group.abort()
