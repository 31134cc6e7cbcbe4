"""Allreduces over sends and receives, cut into chunks that overlap each other's waits."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shoal.runtime.engines.tuning import Connections, Window

# What goes to one peer at a time. Less costs more calls, and more falls out of the cache.
_PIECE_BYTES = 1 << 20
_MOST_CHUNK_BYTES = 16 << 20
# No element of any dtype is cut at a multiple of this.
_ALIGNMENT = 64
_SCATTER, _GATHER = 1, 2


class Job(NamedTuple):
    """Both tensors are of bytes, and may be the same."""

    source: Tensor
    target: Tensor
    # Gets one part of every member's source, in their order, and that part of the target.
    combine: Callable[[list[Tensor], Tensor], None]
    on_done: Callable[[], None] | None = None


class Wires(Protocol):
    rank: int
    size: int

    def post(
        self, send: list[Tensor], receive: list[Tensor], tag: int, connection: int
    ) -> list[Any]:
        """Starts to exchange a tensor with each peer. Those of one tag are paired in order."""

    def wait(self, works: list[Any]) -> None: ...

    def widen(self, connections: int) -> None:
        """Makes sure of so many to each peer."""

    def longest(self, seconds: float) -> float:
        """Of all members."""


@dataclass
class _Chunk:
    job: Job
    source: Tensor
    target: Tensor
    is_last: bool
    connection: int = 0
    works: list[Any] = field(default_factory=list)


class Reductions:
    """Every member adds the same jobs in the same order, but not necessarily at the same moments.

    Each combines its own share of a chunk, and sends that to all. Two members each combine all of
    it, which takes one exchange less for the same bytes.
    """

    def __init__(self, wires: Wires, round_trip: float) -> None:
        self._wires = wires
        self._is_pair = wires.size == 2
        shares = 1 if self._is_pair else wires.size
        self._piece_bytes = _aligned(min(_PIECE_BYTES, _MOST_CHUNK_BYTES // shares))
        self._chunk_bytes = self._piece_bytes * shares
        self._window, self._connections = Window(round_trip), Connections(wires.size - 1)
        self._waiting: deque[_Chunk] = deque()
        # With its inputs, their buffer, the bytes in flight after its start, and the time of that.
        self._scattering: deque[tuple[_Chunk, list[Tensor], Tensor, int, float]] = deque()
        self._gathering: deque[_Chunk] = deque()
        self._spare_buffers: list[Tensor] = []
        self._started = self._in_flight = 0
        self._busy_seconds = 0.0

    def add(self, job: Job) -> None:
        self._waiting.extend(self._cut(job))

    def is_idle(self) -> bool:
        return not (self._waiting or self._scattering or self._gathering)

    def advance(self) -> None:
        """Waits for one chunk at most at each stage. It must not be idle."""
        connections = self._connections
        if connections.is_review_due() and not (self._scattering or self._gathering):
            connections.review(self._wires.longest(self._busy_seconds))
            self._wires.widen(connections.count)
            self._busy_seconds = 0.0
        began = time.perf_counter()
        while (
            self._waiting
            and self._window.has_room(len(self._scattering), self._in_flight, connections.count)
            and not connections.is_review_due()
        ):
            self._scatter(self._waiting.popleft())
        if self._scattering:
            self._combine(*self._scattering.popleft())
        if self._is_pair or len(self._gathering) > len(self._scattering):
            chunk = self._gathering.popleft()
            self._wires.wait(chunk.works)
            if chunk.is_last and chunk.job.on_done:
                chunk.job.on_done()
        self._busy_seconds += time.perf_counter() - began

    def _cut(self, job: Job) -> Iterator[_Chunk]:
        sources, size = job.source.split(self._chunk_bytes), self._chunk_bytes
        targets = sources if job.target is job.source else job.target.split(size)
        for source, target in zip(sources, targets, strict=True):
            yield _Chunk(job, source, target, source is sources[-1])

    def _scatter(self, chunk: _Chunk) -> None:
        rank = self._wires.rank
        shares = self._shares(chunk.source)
        buffer = self._spare_buffers.pop() if self._spare_buffers else self._new_buffer()
        inputs = list(buffer[:, : len(shares[rank])].unbind())
        inputs.insert(rank, shares[rank])
        chunk.connection = self._started % self._connections.count
        self._started += 1
        self._in_flight += chunk.source.nbytes
        self._connections.note(chunk.source.nbytes)
        self._scattering.append((chunk, inputs, buffer, self._in_flight, time.perf_counter()))
        chunk.works = self._wires.post(shares, inputs, _SCATTER, chunk.connection)

    def _combine(
        self, chunk: _Chunk, inputs: list[Tensor], buffer: Tensor, in_flight: int, began: float
    ) -> None:
        wires = self._wires
        wires.wait(chunk.works)
        self._window.note(in_flight, time.perf_counter() - began)
        self._in_flight -= chunk.source.nbytes
        shares = self._shares(chunk.target)
        own = shares[wires.rank]
        chunk.job.combine(inputs, own)
        self._spare_buffers.append(buffer)
        chunk.works = []
        if not self._is_pair:
            chunk.works = wires.post([own] * wires.size, shares, _GATHER, chunk.connection)
        self._gathering.append(chunk)

    def _shares(self, data: Tensor) -> list[Tensor]:
        if self._is_pair:
            return [data, data]
        size = self._wires.size
        width = _aligned(-(-data.nbytes // size))
        return list(data.tensor_split(list(range(width, size * width, width))))

    def _new_buffer(self) -> Tensor:
        shape = (self._wires.size - 1, self._piece_bytes)
        return torch.empty(shape, dtype=torch.uint8, device="cpu")


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
