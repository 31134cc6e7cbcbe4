"""What daemons tell node 0, the hub, and it tells them all. The core carries their requests."""

from typing import Annotated, NamedTuple

import msgspec

from shoal.runtime.protocol.requests import Set
from shoal.runtime.protocol.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]

# The names of the two allreduces with which `join()` begins and ends.
JOIN_BEGINS, JOIN_ENDS = "join()", "the end of join()"
NO_KEY = bytes(16)


def allreduce_named(name: str) -> str:
    """As the core describes it."""
    return f'allreduce "{name}"'


# No element of any dtype is cut at a multiple of this.
ALIGNMENT = 64


class Stall(NamedTuple):
    """A wait. Its identity lasts as long as it does, and only a request has a key."""

    identity: int
    key: bytes
    what: str
    missing: list[int]


class Waiting(Message, frozen=True):
    stalls: list[Stall]


class Aborted(Message, frozen=True):
    """The sender's generation has ended, once so many of each had crossed the network."""

    cause: int
    rank: int
    transfers: Size
    loans: Size


class Departed(Message, frozen=True):
    """These ranks of one node have gone, after it had sent each node so many batches."""

    ranks: Annotated[list[Size], msgspec.Meta(min_length=1)]
    sent: dict[int, int]


class Dismissed(Message, frozen=True):
    """Every node has aborted, so none needs another any more."""


HubMessage = Waiting | Set | Aborted | Departed | Dismissed


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT
