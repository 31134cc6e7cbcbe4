"""MPI, through mpi4py, for host tensors in a job that mpirun started."""

import torch
from mpi4py import MPI
from torch import Tensor

from shoal.runtime.engines import engine

_OPS = {
    engine.AVERAGE: MPI.SUM,
    engine.SUM: MPI.SUM,
    engine.MIN: MPI.MIN,
    engine.MAX: MPI.MAX,
    engine.PRODUCT: MPI.PROD,
}


class MpiEngine(engine.Engine):
    """Takes over the communicator, which should be a duplicate that the script does not use."""

    def __init__(self, communicator: MPI.Intracomm) -> None:
        super().__init__(communicator.rank, communicator.size)
        self._communicator = communicator

    def allreduce(self, tensor: Tensor, op: int) -> None:
        # MPI has no 16-bit floats, and Open MPI's vector code saturates 8-bit sums.
        wide = torch.float32 if tensor.is_floating_point() else torch.int32
        data = tensor.to(wide) if tensor.dtype.itemsize < 4 else tensor
        self._communicator.Allreduce(MPI.IN_PLACE, data.numpy(), _OPS[op])
        if data is not tensor:
            tensor.copy_(data)

    def allgather(self, tensor: Tensor) -> None:
        self._communicator.Allgather(MPI.IN_PLACE, tensor.view(torch.uint8).numpy())

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._communicator.Bcast(tensor.view(torch.uint8).numpy(), root)

    def close(self) -> None:
        if not MPI.Is_finalized():
            self._communicator.Free()
