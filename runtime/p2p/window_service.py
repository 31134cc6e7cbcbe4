"""Carries out what ranks on other nodes ask of this node's windows, so that no rank here has to."""

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from shoal.runtime import _core
from shoal.runtime._core import Lock
from shoal.runtime.protocol.p2p import Chunk, Label, reply_to
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.mailbox import Allocation, Mailbox

Action = Literal["put", "accumulate", "get", "lock", "unlock"]

_MAPPINGS_KEPT = 4096


class Request(msgspec.Struct, frozen=True, array_like=True):
    """The note on a message for a daemon. The reply is empty, except to a get."""

    action: Action
    mailbox: Allocation
    dtype: str
    tensor_bytes: int
    is_guarded: bool = False
    # For a put or accumulate: the sender's buffer, and its p with the weight applied.
    buffer: int = 0
    p: float | None = None
    # For a get.
    home: Allocation | None = None


@dataclass
class _Task:
    request: Request
    label: Label
    host: int
    weight: float
    mailbox: Mailbox
    locks_wanted: list[Lock]
    chunks: deque[Chunk] = field(default_factory=deque)
    locks_held: list[Lock] = field(default_factory=list)
    arrived: int = 0
    written: int = 0


class WindowService:
    """One rank's requests to one window run in order. None ever blocks the caller."""

    def __init__(self, arena: SharedArena, segment: _core.Segment, ranks: int) -> None:
        self._map = functools.lru_cache(_MAPPINGS_KEPT)(arena.map)
        self._segment = segment
        self._ranks = ranks
        self._arriving: dict[tuple[int, int], _Task] = {}
        self._lines: dict[tuple[int, int, bool], deque[_Task]] = {}
        self._replies: list[tuple[int, Chunk]] = []
        self._receipts: list[tuple[int, int | None]] = []
        # Whether a request waits for a mutex.
        self.is_blocked = False

    def accept(self, chunk: Chunk) -> None:
        label = chunk.label
        task = (
            self._open(chunk) if label.opens else self._arriving.pop((label.source, label.serial))
        )
        task.chunks.append(chunk)
        task.arrived += len(chunk.data)
        if task.arrived < label.total_bytes:
            self._arriving[label.source, label.serial] = task

    def advance(self) -> tuple[list[tuple[int, Chunk]], list[tuple[int, int | None]]]:
        """Does what can be done. Returns the replies and receipts, each with its rank."""
        self.is_blocked = False
        for key, line in list(self._lines.items()):
            while line and self._run(line[0]):
                line.popleft()
            if not line:
                del self._lines[key]
        replies, receipts = self._replies, self._receipts
        self._replies, self._receipts = [], []
        return replies, receipts

    def _open(self, chunk: Chunk) -> _Task:
        request = msgspec.msgpack.decode(chunk.label.note, type=Request)
        ((host, weight),) = chunk.recipients.items()
        memory = self._map(request.mailbox.offset, request.mailbox.size)
        mailbox = Mailbox(memory, self._ranks, request.dtype, request.tensor_bytes)
        locks = [Lock.MUTEX] if request.is_guarded or request.action == "lock" else []
        locks += [Lock.READING] if request.is_guarded and request.action == "get" else []
        task = _Task(request, chunk.label, host, weight, mailbox, locks)
        # An unlock must not wait behind a request that waits for it.
        key = (request.mailbox.offset, chunk.label.source, request.action == "unlock")
        self._lines.setdefault(key, deque()).append(task)
        return task

    def _run(self, task: _Task) -> bool:
        """Whether the task has ended."""
        action, sender, ledger = task.request.action, task.label.source, task.mailbox.ledger
        while task.locks_wanted:
            if not ledger.lock(sender, task.locks_wanted[0], sender, self._segment, 0):
                self.is_blocked = True
                return False
            task.locks_held.append(task.locks_wanted.pop(0))
        while task.chunks:
            chunk = task.chunks.popleft()
            self._write(task, chunk.data)
            self._receipts.append((sender, chunk.number))
        if task.written < task.label.total_bytes:
            return False
        if action in ("put", "accumulate"):
            task.mailbox.record(sender, task.request.p, action == "accumulate")
        self._replies += reply_to(task.label, task.host, self._read(task.request))
        for lock in {"lock": [], "unlock": [Lock.MUTEX]}.get(action, task.locks_held):
            ledger.unlock(sender, lock)
        return True

    def _write(self, task: _Task, data: bytes) -> None:
        if data:
            target = task.mailbox.buffer(task.request.buffer)[task.written :][: len(data)]
            task.mailbox.write(target, data, task.weight, task.request.action == "accumulate")
            task.written += len(data)

    def _read(self, request: Request) -> memoryview:
        if (home := request.home) is None:
            return memoryview(b"")
        return memoryview(self._map(home.offset, home.size))[home.start :][: request.tensor_bytes]
