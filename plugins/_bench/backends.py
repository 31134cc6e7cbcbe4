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

OWN_WEIGHT, PEER_WEIGHT = 0.25, 0.75


def weighted_sum(own: Tensor, peer: Tensor) -> Tensor:
    """In place and in one pass over memory, which torch can do because the weights add up to 1."""
    return own.lerp_(peer, PEER_WEIGHT)


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01)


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
        """The call returns the concatenated tensor."""

    def reducescatter(self, tensor: Tensor) -> Call:
        """The call returns this rank's share of the sum."""

    def alltoall(self, tensor: Tensor) -> Call:
        """In equal shares. The call returns what came here."""

    def distribute(self, model: nn.Module, how: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        """`how` is "allreduce", "gossip", "windows", "ddp" or "fsdp". A peer has the last two."""

    def neighbor(self, tensor: Tensor) -> Call:
        """The call mixes the tensor with that of the rank before, and returns it.

        Each goes on from the last one's result. An input that never changed would stay in the
        reader's cache, and so not be moved at all.
        """

    def window(self, tensor: Tensor) -> tuple[Call, Call]:
        """One puts it to the next rank; the other mixes in place with what has been put here."""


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

    def reducescatter(self, tensor: Tensor) -> Call:
        return lambda: hvd.reducescatter(tensor, op=hvd.Sum)

    def alltoall(self, tensor: Tensor) -> Call:
        return lambda: hvd.alltoall(tensor)

    def distribute(self, model: nn.Module, how: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        if how in ("ddp", "fsdp"):
            return TorchDistributed("shoal").distribute(model, how)
        optimizer = _sgd(model)
        hvd.win_free()
        hvd.set_topology()
        if how == "windows":
            return model, hvd.DistributedWinPutOptimizer(optimizer, model)
        if how == "gossip":
            gossiping = hvd.DistributedAdaptWithCombineOptimizer(optimizer, model)
            gossiping.schedule = hvd.GetDynamicOnePeerSendRecvRanks
            return model, gossiping
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def neighbor(self, tensor: Tensor) -> Call:
        self._set_ring()

        def call() -> Tensor:
            nonlocal tensor
            tensor = hvd.neighbor_allreduce(tensor)
            return tensor

        return call

    def window(self, tensor: Tensor) -> tuple[Call, Call]:
        self._set_ring()
        hvd.win_create(tensor, "measured")
        return lambda: hvd.win_put(tensor, "measured"), lambda: hvd.win_update("measured")

    def _set_ring(self) -> None:
        ring = hvd.RingGraph(self.size, connect_style=2)
        for source, destination, edge in ring.edges(data=True):
            edge["weight"] = OWN_WEIGHT if source == destination else PEER_WEIGHT
        hvd.win_free()
        hvd.set_topology(ring, is_weighted=True)


class TorchDistributed:
    def __init__(self, backend: str) -> None:
        if not dist.is_initialized():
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

    def reducescatter(self, tensor: Tensor) -> Call:
        output = tensor.new_empty(len(tensor) // self.size)
        scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        return lambda: (scatter(output, tensor), output)[1]

    def alltoall(self, tensor: Tensor) -> Call:
        output = torch.empty_like(tensor)
        return lambda: (dist.all_to_all_single(output, tensor), output)[1]

    def distribute(self, model: nn.Module, how: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        if how != "fsdp":
            return nn.parallel.DistributedDataParallel(model), _sgd(model)
        from torch.distributed.fsdp import fully_shard

        for part in [*(each for each in model.modules() if isinstance(each, nn.Linear)), model]:
            fully_shard(part)
        return model, _sgd(model)

    def neighbor(self, tensor: Tensor) -> Call:
        received = torch.empty_like(tensor)
        exchange = [
            dist.P2POp(dist.irecv, received, (self.rank - 1) % self.size),
            dist.P2POp(dist.isend, tensor, (self.rank + 1) % self.size),
        ]

        def call() -> Tensor:
            for work in dist.batch_isend_irecv(exchange):
                work.wait()
            return weighted_sum(tensor, received)

        return call

    def window(self, tensor: Tensor) -> tuple[Call, Call]:
        raise ValueError("torch.distributed has no windows")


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

    def reducescatter(self, tensor: Tensor) -> Call:
        output = tensor.new_empty(len(tensor) // self.size)
        call = functools.partial(self._world.Reduce_scatter_block, tensor.numpy(), output.numpy())
        return lambda: (call(), output)[1]

    def alltoall(self, tensor: Tensor) -> Call:
        output = torch.empty_like(tensor)
        call = functools.partial(self._world.Alltoall, tensor.numpy(), output.numpy())
        return lambda: (call(), output)[1]

    def distribute(self, model: nn.Module, how: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        raise ValueError("mpi4py has no training wrapper to measure")

    def neighbor(self, tensor: Tensor) -> Call:
        received = torch.empty_like(tensor)
        ahead, behind = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        exchange = functools.partial(
            self._world.Sendrecv, tensor.numpy(), ahead, 0, received.numpy(), behind
        )
        return lambda: (exchange(), weighted_sum(tensor, received))[1]

    def window(self, tensor: Tensor) -> tuple[Call, Call]:
        # MPI's own memory, which it reaches without the kernel, in one epoch that stays open.
        window = self._mpi.Win.Allocate(tensor.nbytes, comm=self._world)
        received = torch.frombuffer(window.tomemory(), dtype=tensor.dtype).zero_()
        window.Lock_all()
        sent, ahead = tensor.numpy(), (self.rank + 1) % self.size

        def put() -> None:
            window.Put(sent, ahead)
            window.Flush(ahead)

        return put, lambda: weighted_sum(tensor, received)


BACKENDS: dict[str, Callable[[], Backend]] = {
    "shoal": Shoal,
    "gloo": lambda: TorchDistributed("gloo"),
    "nccl": lambda: TorchDistributed("nccl"),
    "mpi": Mpi,
}
