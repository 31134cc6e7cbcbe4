"""Tells apart things of one name, in the same way on every rank."""

from collections import Counter
from collections.abc import Callable

_uses: Counter[str] = Counter()


def count_use(name: str) -> int:
    """1 the first time."""
    _uses[name] += 1
    return _uses[name]


def mark() -> Callable[[], None]:
    """Returns a function that takes back the uses from now until it is called."""
    earlier = _uses.copy()

    def rewind() -> None:
        _uses.clear()
        _uses.update(earlier)

    return rewind
