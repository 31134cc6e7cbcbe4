"""Requests that go straight from rank to rank. cpp/p2p/round.h says how the core runs them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shoal._collectives import session
from shoal._collectives.framework import Framework, T, framework_of
from shoal._collectives.ops import Reducing
from shoal.runtime import _core

# What a round makes of the messages that it receives.
CONCATENATE, MIX, REDUCE = range(3)

# From here on, the core's memory is faster than a framework's fresh pages.
_RECYCLED_BYTES = 256 << 10


class Message(NamedTuple):
    data: Any
    # Each rank's weight. The sender may be among them.
    recipients: Mapping[int, float]
    # If given, the recipient's daemon gets the message.
    request: bytes = b""
    # If given, each recipient in turn gets so many of the rows.
    shares: Sequence[int] | None = None


class Round(NamedTuple):
    messages: Sequence[Message]
    sources: Mapping[int, float]
    mode: int = CONCATENATE
    # None concatenates into new memory, which is then the result.
    output: Any = None


class Operand:
    """A user's tensor as the core can use it, and the way back."""

    __slots__ = ("_restore", "alias", "data", "framework", "tensor")

    def __init__(self, tensor: Any, reducing: bool = True) -> None:
        self.tensor = self.data = tensor
        self.framework = framework_of(tensor)
        self.alias: str | None = None
        self._restore: Callable[[Any], Any] | None = None
        if not self.framework.is_direct(tensor):
            staged = self.framework.stage(tensor, reducing)
            self.data, self.alias, self._restore = staged.data, staged.alias, staged.restore

    @property
    def is_copy(self) -> bool:
        return self._restore is not None

    def output(self, in_place: bool) -> Any:
        """Memory for a result of the same shape."""
        return self.data if in_place or self._restore else empty_like(self.framework, self.data)

    def finisher(self, in_place: bool) -> Callable[[Any], Any] | None:
        """Turns that memory into the user's result."""
        if (restore := self._restore) is None:
            return None
        write = self.framework.writer(self.tensor, in_place)
        return lambda result: write(restore(result))

    def write_back(self) -> None:
        if finish := self.finisher(in_place=True):
            finish(self.data)

    def flat(self, data: Any) -> Any:
        return self.framework.flat(data)

    def restore(self, result: Any) -> Any:
        """To the user's dtype and device."""
        return self._restore(result) if self._restore else result

    def from_rows(self, gathered: _core.Gathered) -> Any:
        return self.restore(self.framework.wrap(gathered, self.data))


def empty_like(framework: Framework[T], data: Any) -> T:
    if data.nbytes < _RECYCLED_BYTES:
        return framework.empty_like(data)
    return framework.wrap(_core.Gathered(data.nbytes, len(data)), data)


def submit(
    kind: _core.Kind,
    like: Any,
    rounds: Sequence[Round],
    channel: str,
    name: str | None = None,
    finish: Callable[[Any], Any] | None = None,
    blocking: bool = False,
    edges: Any = None,
    how: Reducing = Reducing(),  # noqa: B008
    root: int = 0,
    *,
    alias: str | None = None,
    queue: _core.Queue | None = None,
) -> Any:
    """Unnamed requests of one channel pair up in the order of each two ranks' calls.

    Ranks must agree on the dtype and shape of `like`, an operand or a buffer. What belongs to one
    generation gives that one's `queue`.
    """
    if isinstance(like, Operand):
        like, alias = like.data, like.alias
    return (queue or session.queue).p2p(
        kind, like, rounds, channel, edges, *how, root, name, alias, finish, blocking
    )
