"""Finds the state of the last finished step again, in the middle of the next.

A copy after every step would cost too much. But weights and optimizers change only late in a step,
so a *bookmark* copies the rest, which is small, and notes enough to tell whether they have.
"""

from typing import Any, NamedTuple

from shoal._elastic.packing import Packed
from shoal._elastic.values import Values, Watch

# Above this, the values that have no watch are not copied.
_MOST_BYTES = 16 << 20


class Unmarkable(Exception):
    """The state holds something that can change unseen."""


class Bookmark(NamedTuple):
    rest: Packed
    marks: dict[str, Any]


class Bookmarker:
    """Good for as long as the watched values keep their arrays. It may raise Unmarkable."""

    def __init__(self, values: Values) -> None:
        if values.per_rank():  # Their communication goes on between steps.
            raise Unmarkable
        self._values, self._watched = values, values.watchable()
        self._rest = [name for name in values.names if name not in self._watched]
        self._watches: dict[str, Watch] = {}

    def mark(self) -> Bookmark:
        if len(self._watches) < len(self._watched):
            self._watches.update((name, self._values.watch(name)) for name in self._watched)
        rest = self._values.pack(self._rest)
        if sum(each.nbytes for each in rest.tensors.values()) > _MOST_BYTES:
            raise Unmarkable
        marks = {name: watch.mark() for name, watch in self._watches.items()}
        return Bookmark(rest.copy(to_host=False) if rest.tensors else rest, marks)

    def holds(self, bookmark: Bookmark, is_script_paused: bool) -> bool:
        """If the script is running, ask again after copying."""
        return self._values.watchable() == self._watched and all(
            self._watches[name].is_at(mark, is_script_paused)
            for name, mark in bookmark.marks.items()
        )

    def pack(self, bookmark: Bookmark) -> Packed:
        packed = Packed(dict(bookmark.rest.objects), dict(bookmark.rest.tensors))
        for name, mark in bookmark.marks.items():
            packed.add(name, self._watches[name].capture_at(mark))
        return packed

    def close(self) -> None:
        for watch in self._watches.values():
            watch.close()
