"""The systems that are measured, behind one interface.

Each method prepares a call and returns it, so that only the call is timed. The peers get their
fastest ordinary form: buffers converted beforehand, and outputs allocated once.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal.torch as hvd

Call = Callable[[], Any]


class Backend(Protocol):
    rank: int
    size: int

    def barrier(self) -> Call: ...

    def allreduce(self, tensor: Tensor) -> Call:
        """Sums in place."""

    def nonblocking(self, tensors: list[Tensor]) -> Call:
        """Starts an in-place sum of each, and then waits for all."""

    def broadcast(self, tensor: Tensor) -> Call:
        """From rank 0, in place."""

    def allgather(self, tensor: Tensor) -> Call:
        """The call returns the joined tensor."""

    def distribute(
        self, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]: ...


class Shoal:
    def __init__(self) -> None:
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()

    def barrier(self) -> Call:
        return hvd.barrier

    def allreduce(self, tensor: Tensor) -> Call:
        return lambda: hvd.allreduce_(tensor, op=hvd.Sum)

    def nonblocking(self, tensors: list[Tensor]) -> Call:
        def call() -> None:
            for handle in [hvd.allreduce_async_(tensor, op=hvd.Sum) for tensor in tensors]:
                hvd.synchronize(handle)

        return call

    def broadcast(self, tensor: Tensor) -> Call:
        return lambda: hvd.broadcast_(tensor, 0)

    def allgather(self, tensor: Tensor) -> Call:
        return lambda: hvd.allgather(tensor)

    def distribute(
        self, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())


class TorchDistributed:
    def __init__(self, backend: str) -> None:
        dist.init_process_group(backend)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def barrier(self) -> Call:
        return dist.barrier

    def allreduce(self, tensor: Tensor) -> Call:
        return lambda: dist.all_reduce(tensor)

    def nonblocking(self, tensors: list[Tensor]) -> Call:
        def call() -> None:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

        return call

    def broadcast(self, tensor: Tensor) -> Call:
        return lambda: dist.broadcast(tensor, 0)

    def allgather(self, tensor: Tensor) -> Call:
        output = tensor.new_empty(self.size * len(tensor))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed in 2.13.
        return lambda: (gather(output, tensor), output)[1]

    def distribute(
        self, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        return nn.parallel.DistributedDataParallel(model), optimizer


class Mpi:
    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size

    def barrier(self) -> Call:
        return self._world.Barrier

    def allreduce(self, tensor: Tensor) -> Call:
        return functools.partial(self._world.Allreduce, self._mpi.IN_PLACE, tensor.numpy())

    def nonblocking(self, tensors: list[Tensor]) -> Call:
        arrays = [tensor.numpy() for tensor in tensors]
        start, in_place = self._world.Iallreduce, self._mpi.IN_PLACE
        return lambda: self._mpi.Request.Waitall([start(in_place, array) for array in arrays])

    def broadcast(self, tensor: Tensor) -> Call:
        return functools.partial(self._world.Bcast, tensor.numpy())

    def allgather(self, tensor: Tensor) -> Call:
        output = tensor.new_empty(self.size * len(tensor))
        sent, received = tensor.numpy(), output.numpy()

        def call() -> Tensor:
            self._world.Allgather(sent, received)
            return output

        return call

    def distribute(
        self, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        raise ValueError("mpi4py has no training wrapper to measure")


BACKENDS: dict[str, Callable[[], Backend]] = {
    "shoal": Shoal,
    "gloo": lambda: TorchDistributed("gloo"),
    "nccl": lambda: TorchDistributed("nccl"),
    "mpi": Mpi,
}
