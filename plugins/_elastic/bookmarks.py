"""Finds the state of the last finished step again, in the middle of the next.

A copy after every step would cost too much. But weights and optimizers change only late in a step,
so a *bookmark* copies the rest, which is small, and notes enough to tell whether they have.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal._elastic import own
from shoal._elastic.packing import Packed, owner
from shoal._elastic.resume import Position
from shoal._elastic.values import Values, Watch
from shoal.runtime.engines.ledger import Ledger

# Above this, the values that have no watch are not copied.
_MOST_BYTES = 16 << 20
# Every step gets a bookmark if that takes at most the first share of the time. Otherwise only so
# many do that it takes the second.
_MOST_SHARE, _SPARSE_SHARE = 0.02, 0.005
# In steps, and in seconds, for steps that have turned slow.
_LONGEST_STRIDE, _LONGEST_WAIT = 256, 0.5
# A vote carries the attributes that have changed as the bits of a float.
_CHANGE_BITS = 52


class Unmarkable(Exception):
    """The state holds something that can change unseen. Its text says what."""


class Bookmark(NamedTuple):
    position: Position
    rest: Packed
    marks: dict[str, Any]
    seat: own.Seat
    # The last plan of a GPU's engine whose result the script had.
    used: int


def is_sound(ledger: Ledger | None, used: int, pack: Callable[[], Packed]) -> bool:
    """Whether an aborted collective cannot have left garbage in these values."""
    if ledger is None:
        return True
    packed = pack()
    return ledger.proves(used, map(packed.arrays.storage, packed.tensors.values()))


class Bookmarker:
    """Good for as long as the watched values keep their arrays. It may raise Unmarkable."""

    def __init__(self, values: Values) -> None:
        if values.decentralized():  # Their communication goes on between steps.
            raise Unmarkable("the state is decentralized")
        self._values, self._watched, self._per_rank = values, values.watchable(), values.per_rank()
        self._rest = [name for name in values.shared() if name not in self._watched]
        self._watches: dict[str, Watch] = {}
        self._first: dict[str, object] | None = None
        # The attributes that have changed since the first bookmark, one bit for each.
        self.changes = 0

    def mark(self, position: Position) -> Bookmark:
        if len(self._watches) < len(self._watched):
            self._watches.update((name, self._values.watch(name)) for name in self._watched)
        rest, seat = self._values.pack(self._rest), own.capture(self._values, self._per_rank)
        if sum(each.nbytes for each in rest.tensors.values()) > _MOST_BYTES:
            raise Unmarkable("the state has over 16 MiB outside its modules and optimizers")
        self._note_changes(rest)
        marks = {name: watch.mark() for name, watch in self._watches.items()}
        rest, ledger = rest.copy(to_host=False) if rest.tensors else rest, self._values.ledger()
        return Bookmark(position, rest, marks, seat, ledger.used if ledger else 0)

    def holds(self, bookmark: Bookmark, is_script_paused: bool) -> bool:
        """If the script is running, ask again after copying."""
        return self._values.watchable() == self._watched and all(
            self._watches[name].is_at(mark, is_script_paused)
            for name, mark in bookmark.marks.items()
        )

    def pack(self, bookmark: Bookmark) -> Packed:
        """The shared values. The large arrays that have not changed are the live ones."""
        packed = Packed()
        for name, mark in bookmark.marks.items():
            packed.add(name, self._watches[name].capture_at(mark))
        packed.spare = set(packed.tensors)
        return packed.updated(bookmark.rest)

    def rewind(self, bookmark: Bookmark) -> None:
        """As installing what `pack` gives, without the pickling, and the rank's own values too."""
        for name in self._values.shared():
            if not (watch := self._watches.get(name)):
                self._values.install(bookmark.rest, [name])
            elif not watch.undo(mark := bookmark.marks[name]):
                self._values.put_back(name, watch.capture_at(mark))
        own.install(self._values, bookmark.seat)

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()

    def _note_changes(self, rest: Packed) -> None:
        now: dict[str, object] = dict(rest.objects)
        for name, array in rest.tensors.items():
            now[owner(name)] = now[owner(name)], rest.arrays.version(array)
        self._first = self._first or now
        for number, name in enumerate(self._rest):
            self.changes |= (now[name] != self._first[name]) << number % _CHANGE_BITS


class LastStep:
    """One rank's newest bookmark, which outlasts its generation, or why it has none."""

    def __init__(self) -> None:
        self.bookmark: Bookmark | None = None
        self.bookmarker: Bookmarker | None = None
        self.doubt = ""
        # If so, it may hold values that only it has, and no other rank's bookmark will do either.
        self.is_unmarkable = False
        # The processor time of the last few bookmarks, and when the last was made.
        self._costs = deque([0.0], maxlen=4)
        self._marked_at, self._marked_step = 0.0, 0
        self._stride = 1

    def begin(self, values: Values, obstacle: str) -> None:
        """Call this whenever the state has been saved or replaced as a whole."""
        self.forget(obstacle)
        if not obstacle:
            try:
                self.bookmarker = Bookmarker(values)
            except Unmarkable as error:
                self.doubt = str(error)

    def mark(self, position: Position, is_needed: bool = False) -> None:
        now = time.monotonic()
        is_needed |= now - self._marked_at > _LONGEST_WAIT
        if not self.bookmarker or (position.step % self._stride and not is_needed):
            return
        started = time.thread_time()
        if self.bookmark and position.step > self._marked_step:
            step_seconds = (now - self._marked_at) / (position.step - self._marked_step)
            self._stride = choose_stride(min(self._costs) / step_seconds)
        try:
            self.bookmark = self.bookmarker.mark(position)
        except Unmarkable as error:
            self.forget(str(error))
            self.is_unmarkable = True
        self._costs.append(time.thread_time() - started)
        self._marked_at, self._marked_step = now, position.step

    @property
    def changes(self) -> int:
        """With no bookmarks, any attribute may have changed."""
        return self.bookmarker.changes if self.bookmarker else (1 << _CHANGE_BITS) - 1

    def audit(self, ledger: Ledger | None) -> None:
        """Call this at the end of a generation, with its ledger."""
        bookmark, bookmarker = self.bookmark, self.bookmarker
        if not (ledger and bookmark and bookmarker and self.prove()):
            return
        if is_sound(ledger, bookmark.used, lambda: bookmarker.pack(bookmark)):
            self.bookmark = bookmark._replace(used=0)
        else:
            self.forget("the result of an aborted collective may have reached the state")

    def prove(self) -> Position | None:
        """Where the paused script's state can be taken back to."""
        if self.bookmarker and self.bookmark and not self.bookmarker.holds(self.bookmark, True):
            self.forget("the weights had changed since the last step_done()")
        return self.bookmark.position if self.bookmark else None

    def rewind(self, values: Values) -> Position:
        """Takes the state back to where `prove` said."""
        bookmark, bookmarker = self.bookmark, self.bookmarker
        assert bookmark
        assert bookmarker
        bookmarker.rewind(bookmark)
        # Another fault may come before the job has resumed. Loading has counted as a change to
        # whatever is too large for a bookmark to copy.
        if not bookmarker.holds(bookmark, True):
            self.begin(values, "")
            self.mark(bookmark.position, is_needed=True)
        return bookmark.position

    def forget(self, doubt: str) -> None:
        if self.bookmarker:
            self.bookmarker.close()
        self.bookmark = self.bookmarker = None
        self.doubt, self.is_unmarkable = doubt, False


def choose_stride(share_of_a_step: float) -> int:
    """A power of two, so that ranks which reckon differently still mark the same steps."""
    if share_of_a_step <= _MOST_SHARE:
        return 1
    return min(1 << int(share_of_a_step / _SPARSE_SHARE).bit_length(), _LONGEST_STRIDE)
