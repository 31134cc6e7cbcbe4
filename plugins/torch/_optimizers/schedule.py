"""An optimizer's `schedule`: whom it sends to and receives from in each round."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from shoal._collectives import session
from shoal._decentralized import schedules, topology
from shoal.runtime.base.errors import StateError

# The ranks to send to in one round, and those to receive from.
Turn = tuple[list[int], list[int]]

# What a function gets for each parameter of these names.
_ARGUMENTS: dict[str, Callable[[], Any]] = {
    "topo": topology.load_topology,
    "self_rank": session.rank,
    "world_size": session.size,
    "local_rank": lambda: session.machines().position(session.rank()).local_rank,
    "local_size": session.local_size,
}


class Schedule:
    """From a function such as `GetDynamicOnePeerSendRecvRanks`, or from what one returns.

    A function is called at the first round, and again after each resize.
    """

    def __init__(self, given: Any) -> None:
        self.given = given
        self._rounds: Iterator[Turn] | None = None
        self._function: Callable[..., Iterable[Turn]] | None = given
        self._generation = session.generation() if session.has_joined() else None
        if callable(given):
            self._arguments = _arguments_of(given)
        elif isinstance(given, Iterable):
            self._rounds = iter(given)
            own = getattr(schedules, getattr(given, "__name__", ""), None)
            is_own = own is not None and getattr(given, "gi_code", None) is own.__code__
            self._function = own if is_own else None
            self._arguments = _arguments_of(own) if own and is_own else []
        else:
            raise TypeError(f"a schedule is a function or an iterator, not {type(given).__name__}")

    def __getstate__(self) -> dict[str, Any]:
        """A generator cannot be copied, so a copy starts again, as after a resize."""
        if isinstance(self._rounds, Generator):
            return vars(self) | {"given": self._function, "_rounds": None}
        return vars(self)

    def next_round(self) -> Turn:
        if self._rounds is None or self._generation != session.generation():
            if self._function is None:
                raise StateError(
                    "the optimizer's schedule cannot follow a resize or a copy; assign the "
                    "function that makes it, or assign it anew inside the training function"
                )
            self._generation = session.generation()
            arguments = {name: _ARGUMENTS[name]() for name in self._arguments}
            self._rounds = iter(self._function(**arguments))
        if (turn := next(self._rounds, None)) is None:
            raise ValueError("the optimizer's schedule has run out; itertools.cycle repeats one")
        destinations, sources = turn
        return list(destinations), list(sources)


def _arguments_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty]
    if unknown := [name for name in required if name not in _ARGUMENTS]:
        raise TypeError(f"a schedule may ask for {', '.join(_ARGUMENTS)}, but not for {unknown[0]}")
    return required
