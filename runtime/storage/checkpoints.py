"""A node's commits, in memory that no worker owns."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.runtime.base.errors import MismatchError
from shoal.runtime.base.machine import available_memory, memory_file
from shoal.runtime.base.threads import start_thread
from shoal.runtime.protocol.commits import Commit, Name, Reserve, Written

_WORTH_WARMING = 16 << 20


@dataclass
class _Draft:
    request: Reserve
    buffer: int
    written: int = 0
    commit: Commit | None = None


class InMemoryCheckpoints:
    """The newest commit is never written to, so one that is cut short leaves it whole.

    Buffers are reused, since fresh pages are many times slower than warm ones. There are two, and
    a third only while a snapshot is being written from an older commit.
    """

    def __init__(self, limit: int, has_snapshots: bool) -> None:
        self._limit = limit
        self._copies = 3 if has_snapshots else 2
        self._lock = threading.Lock()
        self._pinned: int | None = None
        self._draft: _Draft | None = None
        self.descriptors: list[int] = []
        # With the number of its buffer.
        self.newest: tuple[Commit, int] | None = None
        # Good until the next is begun, which is only once the newest is whole on every node.
        self.previous: tuple[Commit, int] | None = None

    def reserve(self, request: Reserve) -> int:
        draft = self._draft
        if draft is None or draft.request.name != request.name:
            self._draft = draft = _Draft(request, self.blank(request.size))
        elif draft.request.layout != request.layout:
            raise MismatchError("the ranks' states hold tensors of different shapes or dtypes")
        self._grow(draft.buffer, request.size)
        return draft.buffer

    def note_written(self, written: Written) -> None:
        draft = self._draft
        if draft and draft.request.name == written.name:
            draft.written += 1
            draft.commit = written.commit or draft.commit
            if draft.commit and draft.written == draft.request.writers:
                self.install(draft.commit, draft.buffer)
                self._warm_the_next(os.fstat(self.descriptors[draft.buffer]).st_size)

    def blank(self, size: int) -> int:
        """A buffer that may be overwritten. Raises MemoryError if commits this large cannot fit."""
        self._draft = self.previous = None
        with self._lock:
            busy = (self._pinned, self.newest and self.newest[1])
        buffer = next(number for number in range(3) if number not in busy)
        if buffer == len(self.descriptors):
            self.descriptors.append(memory_file("shoal-commit"))
        self._grow(buffer, size)
        return buffer

    def install(self, commit: Commit, buffer: int) -> None:
        with self._lock:
            self.previous, self.newest, self._draft = self.newest, (commit, buffer), None

    def revert(self, name: Name | None) -> None:
        """None drops both commits."""
        with self._lock:
            if name is None:
                self.newest = self.previous = None
            elif self.previous and self.previous[0].name == name:
                self.newest, self.previous = self.previous, None

    @contextlib.contextmanager
    def pin(self) -> Iterator[tuple[Commit, int] | None]:
        """Lends one other thread the newest commit and its descriptor."""
        with self._lock:
            newest = self.newest
            self._pinned = newest[1] if newest else None
        try:
            yield (newest[0], self.descriptors[newest[1]]) if newest else None
        finally:
            self._pinned = None

    def _warm_the_next(self, size: int) -> None:
        """Gets the pages for the next commit while training goes on. No content changes."""
        if size < _WORTH_WARMING:
            return
        if len(self.descriptors) == 1:
            self.descriptors.append(memory_file("shoal-commit"))
        for descriptor in self.descriptors[:2]:
            if os.fstat(descriptor).st_size < size:
                os.ftruncate(descriptor, size)
                start_thread(_warm, descriptor, size)

    def _grow(self, buffer: int, size: int) -> None:
        if size <= os.fstat(self.descriptors[buffer]).st_size:
            return
        # The pages appear only as they are written, and then a shortage would kill the writer.
        room = available_memory() + sum(os.fstat(each).st_blocks * 512 for each in self.descriptors)
        room = min(room, self._limit or room)
        if self._copies * size > room:
            raise MemoryError(
                f"the state takes {size / 2**20:,.0f} MiB and a node keeps {self._copies} copies, "
                f"but its memory limit leaves only {room / 2**20:,.0f} MiB for commits"
            )
        os.ftruncate(self.descriptors[buffer], size)


def _warm(descriptor: int, size: int) -> None:
    """In pieces, since each holds up whoever else uses the file."""
    with contextlib.suppress(OSError):  # The commit itself will say what is wrong.
        for offset in range(0, size, _WORTH_WARMING):
            os.posix_fallocate(descriptor, offset, min(_WORTH_WARMING, size - offset))
