"""What every engine offers. An engine takes buffers, and knows nothing of daemons or queues."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

# Horovod's numbers. To an engine, Average is Sum: the caller divides.
AVERAGE, SUM, MIN, MAX, PRODUCT = 0, 1, 3, 4, 5

# What every engine can reduce.
COMMON_DTYPES = frozenset(
    {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.int8, torch.uint8, torch.int32, torch.int64}
)


class Engine(ABC):
    """All members make the same calls in the same order, each from one thread.

    Tensors are flat, contiguous and not empty, and are overwritten with the result. On the host a
    call returns when it is done; on a GPU, when it has been queued on the current stream.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @staticmethod
    def view(memory: memoryview, dtype: str) -> Tensor:
        """Lets a caller that does not import torch hand over host memory."""
        if not memory.nbytes:  # torch views no empty buffer.
            return torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
        return torch.frombuffer(memory, dtype=getattr(torch, dtype))

    @abstractmethod
    def allreduce(self, tensor: Tensor, op: int) -> None: ...

    @abstractmethod
    def allgather(self, tensor: Tensor) -> None:
        """The tensor has one equal share for each member, who has filled in its own."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Frees the connections. No call may be under way."""

    def check(self) -> None:  # noqa: B027
        """Raises the error that queued work has met, if any. Any thread may call it."""

    def abort(self) -> None:  # noqa: B027
        """Ends a call that another thread is stuck in, if the library can."""
