"""Tells apart things of one name, in the same way on every rank."""

from collections import Counter
from collections.abc import Callable

_uses: Counter[str] = Counter()
# Each does as `mark`, for what a plugin keeps under such names.
markers: list[Callable[[], Callable[[], None]]] = []


def count_use(name: str) -> int:
    """1 the first time."""
    _uses[name] += 1
    return _uses[name]


def mark() -> Callable[[], None]:
    """Returns a function that takes back the uses from now until it is called.

    A survivor that makes its model again must give it the names that a newcomer does.
    """
    earlier, others = _uses.copy(), [marker() for marker in markers]

    def rewind() -> None:
        _uses.clear()
        _uses.update(earlier)
        for other in others:
            other()

    return rewind
