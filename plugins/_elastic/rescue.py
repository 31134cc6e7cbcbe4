"""Commits the last finished step without the other ranks, when they cannot meet for a commit.

That is when the node must go before the step ends, or the job takes long to regroup. In replicated
state any one rank's finished step is everyone's, so the first rank of each node commits its own.
"""

import _thread
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from shoal._collectives import session
from shoal._elastic import own, termination
from shoal._elastic.bookmarks import is_sound
from shoal._elastic.packing import Packed
from shoal._elastic.records import Records
from shoal._elastic.values import RANKS, Values
from shoal.runtime.protocol.stdio import Notice

# Quick steps end in an ordinary commit within this many seconds, and need no other. Nor does a job
# that regroups so soon after a fault.
_PATIENCE = 0.2


class Rescue:
    """Make a new one in each generation. Only `hurry` may be called from another thread."""

    def __init__(
        self, values: Values, records: Records, steps: Callable[[], int], is_possible: bool
    ) -> None:
        self._values, self._records, self._finished_steps = values, records, steps
        self._journal = records.journal
        self._generation, self._is_alone = session.generation(), session.size() == 1
        self.is_possible = is_possible
        self.committed_at = 0.0
        # Held while a commit is being made.
        self._lock = threading.Lock()
        self._is_closed = self._has_faulted = False
        self._hurried_at: float | None = None

    def hurry(self) -> None:
        """The node is about to go."""
        self._hurried_at = self._hurried_at or time.monotonic()
        self._commit_soon()

    def note_step(self) -> None:
        if self._hurried_at:
            session.report("stopping", self._finished_steps())
            self.hurry()

    def note_no_verdict(self) -> None:
        """Steps that have turned slow would take many more to agree on a commit."""
        if self._hurried_at and time.monotonic() >= self._hurried_at + _PATIENCE:
            with self._lock, self._as_best_effort():
                if self._is_due(step := self._finished_steps()):
                    seat = own.capture(self._values, self._values.per_rank())
                    packed, ledger = self._values.pack(), session.ledger()
                    if is_sound(ledger, ledger.used if ledger else 0, lambda: packed):
                        self._commit(packed, seat, step, lambda: True)

    def note_fault(self) -> None:
        self._has_faulted = True
        if self._hurried_at:
            self._commit_bookmark()
        else:
            self._commit_soon()

    @contextlib.contextmanager
    def standing_back(self) -> Iterator[None]:
        """For an ordinary commit. If that is cut short, other ranks may still be writing."""
        with self._lock:
            self.is_possible = False
            yield

    def close(self, is_leaving: bool) -> None:
        if is_leaving and self._has_faulted:
            self._commit_bookmark()
        with self._lock:
            self._is_closed = True

    def _commit_soon(self) -> None:
        def wait_and_commit() -> None:
            time.sleep(_PATIENCE)
            self._commit_bookmark()

        # `threading` would wait until the thread runs, and hold up the job's regrouping.
        _thread.start_new_thread(wait_and_commit, ())

    def _commit_bookmark(self) -> None:
        with self._lock, self._as_best_effort():
            if self._is_closed:
                return
            if self._hurried_at:
                session.report("stopping", self._finished_steps())
                termination.hurry_snapshots()
            # In this order. Once the generation has been left, its bookmark has been audited.
            ledger, last = session.ledger(), self._records.last_step
            bookmark, bookmarker = last.bookmark, last.bookmarker
            if not (bookmark and bookmarker and self._is_due(step := bookmark.position.step)):
                return

            def holds() -> bool:
                return bookmarker.holds(bookmark, self._has_faulted) and is_sound(
                    ledger, bookmark.used, lambda: bookmarker.pack(bookmark)
                )

            if holds():
                packed = bookmarker.pack(bookmark).updated(bookmark.seat.values)
                self._commit(packed, bookmark.seat, step, holds)

    def _commit(
        self, packed: Packed, seat: own.Seat, step: int, is_valid: Callable[[], bool]
    ) -> None:
        packed = packed.updated(self._records.roots.newer_than(packed))
        packed.objects[RANKS] = self._records.own.encode([own.to_bytes(seat)], self._is_alone)
        # Nodes that do this at the same step give it the same name, and others do not.
        name = self._generation, self._journal.name[1] + step - self._journal.step
        if self._journal.write(packed, name, step, alone=True, is_valid=is_valid):
            self.committed_at = time.monotonic()
            if self._is_alone:
                self._records.own.remember(name, 0, seat)

    def _is_due(self, step: int) -> bool:
        return self.is_possible and step > self._journal.step

    @staticmethod
    @contextlib.contextmanager
    def _as_best_effort() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The last ordinary commit stands.
            with contextlib.suppress(Exception):
                session.commits().tell(Notice(f"cannot commit the last finished step: {error!r}"))
