"""Sets up each measured operation and checks its result."""

import copy
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from shoal._bench.backends import Backend, Call

_MLP_WIDTHS = (2048,) * 7
_BATCH = 8


def _pattern(size: int, rank: int) -> Tensor:
    """Small whole numbers, whose sums are exact, and which differ by rank and by position."""
    count = size // torch.float32.itemsize
    return (torch.arange(251, dtype=torch.float32) + rank).repeat(count // 251 + 1)[:count].clone()


def _sum_of_patterns(size: int, ranks: int) -> Tensor:
    return _pattern(size, 0) * ranks + sum(range(ranks))


def _check(correct: bool) -> None:
    if not correct:
        raise RuntimeError("the operation gave a wrong result")


def allreduce(backend: Backend, size: int, count: int) -> Call:
    tensors = [_pattern(size, backend.rank) + index for index in range(count)]
    call = backend.allreduce(tensors[0]) if count == 1 else backend.nonblocking(tensors)
    call()
    total = _sum_of_patterns(size, backend.size)
    for index, tensor in enumerate(tensors):
        _check(torch.equal(tensor, total + index * backend.size))
        tensor.zero_()  # Anything else would overflow as it is summed again and again.
    return call


def broadcast(backend: Backend, size: int, count: int) -> Call:
    tensor = _pattern(size, backend.rank)
    call = backend.broadcast(tensor)
    call()
    _check(torch.equal(tensor, _pattern(size, 0)))
    return call


def allgather(backend: Backend, size: int, count: int) -> Call:
    """`size` is that of the result."""
    share = size // backend.size
    call = backend.allgather(_pattern(share, backend.rank))
    _check(torch.equal(call(), torch.cat([_pattern(share, rank) for rank in range(backend.size)])))
    return call


def barrier(backend: Backend, size: int, count: int) -> Call:
    return backend.barrier()


def train(backend: Backend, size: int, count: int) -> Call:
    """One step of SGD on an MLP with 25 million parameters."""
    torch.manual_seed(0)
    layers = [(nn.Linear(*widths), nn.ReLU()) for widths in itertools.pairwise(_MLP_WIDTHS)]
    model: nn.Module = nn.Sequential(*itertools.chain.from_iterable(layers))
    batches = torch.randn(backend.size, _BATCH, _MLP_WIDTHS[0])
    alone = copy.deepcopy(model)
    alone(batches).square().mean().backward()
    model, optimizer = backend.distribute(model, torch.optim.SGD(model.parameters(), lr=0.01))

    def step() -> None:
        optimizer.zero_grad()
        model(batches[backend.rank]).square().mean().backward()
        optimizer.step()

    step()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert ours.grad is not None
        assert expected.grad is not None
        _check(bool(torch.dist(ours.grad, expected.grad) < 0.02 * expected.grad.norm()))
    return step


CASES: dict[str, Callable[[Backend, int, int], Call]] = {
    "allreduce": allreduce,
    "nonblocking": allreduce,
    "broadcast": broadcast,
    "allgather": allgather,
    "barrier": barrier,
    "train": train,
}
