"""Allreduces over sends and receives, cut into chunks that overlap each other's waits."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shoal.runtime._core import OPENING_BYTES
from shoal.runtime.engines.tuning import Connections, Window, is_worth_opening
from shoal.runtime.protocol.collectives import aligned

# What goes to one peer at a time. Less costs more calls, and more falls out of the cache.
_PIECE_BYTES = 2 << 20
_MOST_CHUNK_BYTES = 16 << 20
_SCATTER, _GATHER, _OPENING, DEAL_TAG = 1, 2, 3, 4


def piece_bytes(shares: int) -> int:
    return aligned(min(_PIECE_BYTES, _MOST_CHUNK_BYTES // shares))


class Job(NamedTuple):
    """Both tensors are of bytes, and may be the same."""

    source: Tensor
    target: Tensor
    # Gets one part of every member's source, in their order, and that part of the target.
    combine: Callable[[list[Tensor], Tensor], None]
    # A bit for each member that has called `open` for it.
    openers: int = 0
    on_done: Callable[[], None] | None = None


class Wires(Protocol):
    rank: int
    size: int

    def post(
        self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor], tag: int, connection: int
    ) -> list[Any]:
        """Starts an exchange with the peers among the keys. One tag's are paired in order."""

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
    openers: int
    connection: int = 0
    works: list[Any] = field(default_factory=list)


class Reductions:
    """Every member adds the same jobs in the same order, but not necessarily at the same moments.

    Each combines its own share of a chunk, and sends that to all. Two members each combine all of
    it, which takes one exchange less for the same bytes.

    A member may `open` a job before its place in the order is known. Each keeps a receive waiting
    for that from every peer, and reads it only for a job that names the peer among its openers.
    """

    def __init__(self, wires: Wires, round_trip: float) -> None:
        self._wires = wires
        self._is_pair = wires.size == 2
        self.wants_openings = is_worth_opening(round_trip)
        shares = 1 if self._is_pair else wires.size
        self._piece_bytes = piece_bytes(shares)
        self._chunk_bytes = self._piece_bytes * shares
        self._window, self._connections = Window(round_trip), Connections(wires.size - 1)
        # The jobs that are still to start in full, and how much of the first has.
        self._waiting: deque[Job] = deque()
        self._offset = 0
        # With its inputs, their buffer, the bytes in flight after its start, and the time of that.
        self._scattering: deque[tuple[_Chunk, list[Tensor], Tensor, int, float]] = deque()
        self._gathering: deque[_Chunk] = deque()
        self._spare_buffers: list[Tensor] = []
        self._started = self._in_flight = 0
        self._busy_seconds = 0.0
        self._peers = [each for each in range(wires.size) if each != wires.rank]
        # For each peer's openings, and the receive of its next. Then the sends of this member's.
        self._openings = dict(zip(self._peers, self._new_buffer(), strict=True))
        self._next_openings: dict[int, list[Any]] = {}
        self._own_opening: list[Any] = []

    def open(self, source: Tensor) -> None:
        """That must stay as it is until the job is done."""
        shares = dict(enumerate(self._shares(source[:OPENING_BYTES])))
        self._own_opening = self._wires.post(shares, {}, _OPENING, 0)

    def add(self, job: Job) -> None:
        self._waiting.append(job)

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
        while self._can_scatter():
            self._scatter(self._next_chunk())
        if self._scattering:
            self._combine(*self._scattering.popleft())
        if self._is_pair or len(self._gathering) > len(self._scattering):
            chunk = self._gathering.popleft()
            self._wires.wait(chunk.works)
            if chunk.is_last and chunk.job.on_done:
                chunk.job.on_done()
        self._busy_seconds += time.perf_counter() - began
        if self.wants_openings and self.is_idle():
            # Only now. Gloo's word of a receive makes a peer that has left drop its unsent data.
            with contextlib.suppress(RuntimeError):  # It has left.
                self._await_openings(self._peers)

    def _can_scatter(self) -> bool:
        connections, scattering = self._connections, self._scattering
        return (
            bool(self._waiting)
            and self._window.has_room(len(scattering), self._in_flight, connections.count)
            and not connections.is_review_due()
            # Two would need the same buffers.
            and not (self._is_opened_next() and any(each[0].openers for each in scattering))
        )

    def _is_opened_next(self) -> bool:
        return bool(self._waiting[0].openers and not self._offset)

    def _await_openings(self, peers: list[int]) -> None:
        for peer in peers:
            if peer not in self._next_openings:
                buffer = {peer: self._openings[peer]}
                self._next_openings[peer] = self._wires.post({}, buffer, _OPENING, 0)

    def _next_chunk(self) -> _Chunk:
        """It is cut only now, when all members have the same number of connections."""
        job, start = self._waiting[0], self._offset
        openers, total = job.openers * self._is_opened_next(), job.source.nbytes
        for_each = max(OPENING_BYTES, aligned(-(-total // self._connections.count)))
        end = start + (OPENING_BYTES if openers else min(self._chunk_bytes, for_each))
        self._offset = end if end < total else 0
        if not self._offset:
            self._waiting.popleft()
        return _Chunk(job, job.source[start:end], job.target[start:end], not self._offset, openers)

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
        send, receive = dict(enumerate(shares)), dict(enumerate(inputs))
        if chunk.openers >> rank & 1:
            send, chunk.works, self._own_opening = {}, self._own_opening, []
        for peer in self._peers if chunk.openers and shares[rank].nbytes else ():
            if chunk.openers >> peer & 1:
                self._await_openings([peer])
                inputs[peer] = self._openings[peer][: receive.pop(peer).nbytes]
                chunk.works += self._next_openings.pop(peer)
        chunk.works += self._wires.post(send, receive, _SCATTER, chunk.connection)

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
            send, receive = dict.fromkeys(self._peers, own), dict(enumerate(shares))
            chunk.works = wires.post(send, receive, _GATHER, chunk.connection)
        self._gathering.append(chunk)

    def _shares(self, data: Tensor) -> list[Tensor]:
        if self._is_pair:
            return [data, data]
        size = self._wires.size
        width = aligned(-(-data.nbytes // size))
        return list(data.tensor_split(list(range(width, size * width, width))))

    def _new_buffer(self) -> Tensor:
        shape = (self._wires.size - 1, self._piece_bytes)
        return torch.empty(shape, dtype=torch.uint8, device="cpu")
