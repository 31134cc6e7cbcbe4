"""Sets up each measured operation and checks its result."""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from shoal._bench.backends import OWN_WEIGHT, PEER_WEIGHT, Backend, Call

_MLP_WIDTHS = (2048,) * 7
_SMALL_WIDTHS = (512,) * 5
_TINY_WIDTHS = (64,) * 3
_BATCH = 8
# Stands for an accelerator's work, so that the ranks need no cores of their own.
_STEP_SECONDS = 0.02
_SLOWDOWN = 4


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


def narrow_allreduce(backend: Backend, size: int, count: int, dtype: torch.dtype) -> Call:
    inputs = [_pattern(2 * size, rank).to(dtype) for rank in range(backend.size)]
    total = functools.reduce(torch.add, (each.float() for each in inputs)).to(dtype)
    call = backend.allreduce(tensor := inputs[backend.rank])
    call()
    _check(torch.allclose(tensor, total, rtol=0.02))
    tensor.zero_()
    return call


def copy_add(backend: Backend, size: int, count: int) -> Call:
    """The least that an allreduce of two ranks through a buffer has to do."""
    tensor, buffer = (_pattern(size, 0).zero_() for _ in range(2))
    return lambda: tensor.add_(buffer.copy_(tensor))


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


def reducescatter(backend: Backend, size: int, count: int) -> Call:
    call = backend.reducescatter(_pattern(size, backend.rank))
    _check(
        torch.equal(call(), _sum_of_patterns(size, backend.size).chunk(backend.size)[backend.rank])
    )
    return call


def alltoall(backend: Backend, size: int, count: int) -> Call:
    call = backend.alltoall(_pattern(size, backend.rank))
    parts = [_pattern(size, rank).chunk(backend.size)[backend.rank] for rank in range(backend.size)]
    _check(torch.equal(call(), torch.cat(parts)))
    return call


def _mixed_patterns(backend: Backend, size: int) -> Tensor:
    behind = _pattern(size, (backend.rank - 1) % backend.size)
    return OWN_WEIGHT * _pattern(size, backend.rank) + PEER_WEIGHT * behind


def neighbor(backend: Backend, size: int, count: int) -> Call:
    call = backend.neighbor(_pattern(size, backend.rank))
    _check(torch.equal(call(), _mixed_patterns(backend, size)))
    return call


def window(backend: Backend, size: int, count: int) -> Call:
    tensor = _pattern(size, backend.rank)
    put, update = backend.window(tensor)
    for step in (backend.barrier(), put, backend.barrier(), update):
        step()
    _check(torch.equal(tensor, _mixed_patterns(backend, size)))
    return lambda: (put(), update())


def barrier(backend: Backend, size: int, count: int) -> Call:
    return backend.barrier()


def train(backend: Backend, size: int, count: int, how: str = "allreduce") -> Call:
    """One step of SGD on an MLP with 25 million parameters."""
    model, batches = _mlp(_MLP_WIDTHS, backend.size)
    alone = copy.deepcopy(model)
    alone(batches).square().mean().backward()
    step = _stepper(backend, model, batches[backend.rank], how)
    step()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert ours.grad is not None
        assert expected.grad is not None
        gradient = getattr(ours.grad, "full_tensor", ours.grad.detach)()
        _check(bool(torch.dist(gradient, expected.grad) < 0.02 * expected.grad.norm()))
    return step


def gossip(backend: Backend, size: int, count: int) -> Call:
    """One step on an MLP with 1 million parameters, in which Shoal averages with one peer."""
    model, batches = _mlp(_SMALL_WIDTHS, backend.size)
    return _checked(_stepper(backend, model, batches[backend.rank], "gossip"))


def straggler(backend: Backend, size: int, count: int, how: str = "windows") -> Call:
    """A small step that also sleeps, on the last rank four times as long. Shoal uses win-put."""
    model, batches = _mlp(_TINY_WIDTHS, backend.size)
    step = _checked(_stepper(backend, model, batches[backend.rank], how))
    pause = _STEP_SECONDS * (_SLOWDOWN if backend.rank == backend.size - 1 else 1)

    def slow_step() -> None:
        time.sleep(pause)
        step()

    return slow_step


def _mlp(widths: Sequence[int], ranks: int) -> tuple[nn.Module, Tensor]:
    """And a batch for each rank."""
    torch.manual_seed(0)
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
    model = nn.Sequential(*itertools.chain.from_iterable(layers))
    return model, torch.randn(ranks, _BATCH, widths[0])


def _stepper(backend: Backend, model: nn.Module, batch: Tensor, how: str) -> Call:
    model, optimizer = backend.distribute(model, how)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def _checked(step: Call) -> Call:
    losses = [step().item() for _ in range(4)]
    _check(losses[-1] < losses[0])
    return step


CASES: dict[str, Callable[[Backend, int, int], Call]] = {
    "allreduce": allreduce,
    "nonblocking": allreduce,
    "bfloat16": functools.partial(narrow_allreduce, dtype=torch.bfloat16),
    "float16": functools.partial(narrow_allreduce, dtype=torch.float16),
    "copy-add": copy_add,
    "broadcast": broadcast,
    "allgather": allgather,
    "barrier": barrier,
    "reducescatter": reducescatter,
    "alltoall": alltoall,
    "train": train,
    "ddp": functools.partial(train, how="ddp"),
    "fsdp": functools.partial(train, how="fsdp"),
    "neighbor": neighbor,
    "window": window,
    "gossip": gossip,
    "straggler": straggler,
    "straggler-allreduce": functools.partial(straggler, how="allreduce"),
}
