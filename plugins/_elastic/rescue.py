"""Commits the last finished step without the other ranks, when they cannot meet for a commit.

That is when the node must go before the step ends, or the network has failed. In replicated state
any one rank's finished step is everyone's, so the first rank of each node commits its own.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from shoal._collectives import session
from shoal._elastic import termination
from shoal._elastic.bookmarks import Bookmark, Bookmarker, Unmarkable
from shoal._elastic.commits import Journal
from shoal._elastic.packing import Packed
from shoal._elastic.values import Values
from shoal.runtime._core import AbortCause
from shoal.runtime.protocol.stdio import Notice

# Quick steps end in an ordinary commit within this many seconds, and need no other.
_PATIENCE = 0.2
# Bookmarks take at most this share of the time, and this many seconds at a stretch.
_TIME_SHARE, _ALLOWANCE = 0.02, 0.05
_LOST_NETWORK = (AbortCause.NETWORK_FAILED, AbortCause.MEMBER_LOST)


class Rescue:
    """Make a new one in each generation. Only `hurry` may be called from another thread."""

    def __init__(
        self, values: Values, journal: Journal, finished_steps: Callable[[], int], is_allowed: bool
    ) -> None:
        self._values, self._journal, self._finished_steps = values, journal, finished_steps
        self._is_allowed = is_allowed
        self.committed_at = 0.0
        # Held while a commit is being made.
        self._lock = threading.Lock()
        self._wants_bookmarks = bool(session.settings().state_dir) or len(session.nodes().nodes) > 1
        self._bookmarker: Bookmarker | None = None
        self._bookmark: tuple[int, Bookmark] | None = None
        self._is_markable = self._is_possible = self._can_commit_alone()
        self._is_closed = False
        self._allowance, self._marked_at = _ALLOWANCE, time.monotonic()
        self._hurried_at: float | None = None

    def hurry(self) -> None:
        """The node is about to go."""
        self._hurried_at = self._hurried_at or time.monotonic()
        timer = threading.Timer(_PATIENCE, self._commit_in_mid_step)
        timer.daemon = True
        timer.start()

    def note_step(self) -> None:
        self._bookmark = None
        if self._wants_bookmarks and self._is_markable:
            self._mark()
        if self._hurried_at:
            session.report("stopping", self._finished_steps())
            self.hurry()

    def note_no_verdict(self) -> None:
        """Steps that have turned slow would take many more to agree on a commit."""
        if self._hurried_at and time.monotonic() >= self._hurried_at + _PATIENCE:
            with self._lock, self._as_best_effort():
                if self._is_due(step := self._finished_steps()):
                    self._commit(self._values.pack(), step, self._is_sound)

    def note_fault(self) -> None:
        if self._hurried_at or session.abort_cause() in _LOST_NETWORK:
            with self._lock, self._as_best_effort():
                self._commit_bookmark(is_script_paused=True)

    def note_join(self) -> None:
        """The ranks have taken different numbers of steps, so the count names no one state."""
        self._is_possible = self._is_markable = False
        self._bookmark = None

    @contextlib.contextmanager
    def standing_back(self) -> Iterator[None]:
        """For an ordinary commit. If that is cut short, other ranks may still be writing."""
        with self._lock:
            self._forget()
            yield
            self._is_markable = self._is_possible = self._can_commit_alone()

    def close(self) -> None:
        with self._lock:
            self._forget()
            self._is_closed = True

    def _forget(self) -> None:
        if self._bookmarker:
            self._bookmarker.close()
        self._bookmarker = self._bookmark = None
        self._is_possible = self._is_markable = False

    def _mark(self) -> None:
        started = time.monotonic()
        earned, self._marked_at = _TIME_SHARE * (started - self._marked_at), started
        self._allowance = min(_ALLOWANCE, self._allowance + earned)
        if self._allowance > 0:
            try:
                self._bookmarker = self._bookmarker or Bookmarker(self._values)
                self._bookmark = self._finished_steps(), self._bookmarker.mark()
            except Unmarkable:
                self._is_markable = False
            self._allowance -= time.monotonic() - started

    def _can_commit_alone(self) -> bool:
        return self._is_allowed and self._values.are_all_packed() and not self._values.is_sharded()

    def _commit(self, packed: Packed, step: int, is_valid: Callable[[], bool]) -> None:
        # Nodes that do this at the same step give it the same name, and others do not.
        sequence = self._journal.name[1] + step - self._journal.step
        if self._journal.write(packed, sequence, step, alone=True, is_valid=is_valid):
            self.committed_at = time.monotonic()

    def _commit_in_mid_step(self) -> None:
        with self._lock, self._as_best_effort():
            if not self._is_closed:
                session.report("stopping", self._finished_steps())
                termination.hurry_snapshots()
                self._commit_bookmark(is_script_paused=False)

    def _commit_bookmark(self, is_script_paused: bool) -> None:
        marked, bookmarker = self._bookmark, self._bookmarker
        if not (marked and bookmarker and self._is_due(marked[0])):
            return
        step, bookmark = marked

        def holds() -> bool:
            return bookmarker.holds(bookmark, is_script_paused) and self._is_sound()

        if holds():
            self._commit(bookmarker.pack(bookmark), step, holds)

    def _is_due(self, step: int) -> bool:
        return self._is_possible and step > self._journal.step

    @staticmethod
    def _is_sound() -> bool:
        """An engine on a GPU returns before it has finished, and leaves garbage after an abort."""
        return not (session.has_aborted() and session.has_engines())

    @staticmethod
    @contextlib.contextmanager
    def _as_best_effort() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The last ordinary commit stands.
            with contextlib.suppress(Exception):
                session.commits().tell(Notice(f"cannot commit the last finished step: {error!r}"))
