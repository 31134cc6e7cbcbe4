"""What daemons tell each other. Everything goes to or from node 0, the hub."""

from typing import Annotated, NamedTuple

import msgspec

from shoal.runtime.protocol.requests import Set
from shoal.runtime.protocol.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]

# The names of the two allreduces with which `join()` begins and ends.
JOIN_BEGINS, JOIN_ENDS = "join()", "the end of join()"


def allreduce_named(name: str) -> str:
    """As the core describes it."""
    return f'allreduce "{name}"'


class Announcement(msgspec.Struct, frozen=True, array_like=True):
    """A request that all of one node's ranks have submitted, as the core describes it."""

    key: bytes
    what: str
    properties: Annotated[list[str], msgspec.Meta(min_length=7, max_length=7)]
    route: int
    kind: int
    dtype: str
    op: int
    size: Size
    rows: Size
    payload: bytes
    submission: bytes = b""


class Stall(NamedTuple):
    """A wait. Its identity lasts as long as it does, and only a request's key is not zeros."""

    identity: int
    key: bytes
    what: str
    missing: list[int]


class Announce(Message, frozen=True):
    announcements: list[Announcement]


class Waiting(Message, frozen=True):
    stalls: list[Stall]


class ReducedData(msgspec.Struct, frozen=True, array_like=True):
    """The result of a small request, or why the request is refused."""

    key: bytes
    data: bytes
    rows: Size = 0
    refused: bool = False


class ReducedBatch(Message, frozen=True):
    results: list[ReducedData]


class Delegate(Message, frozen=True):
    """The next plan for the workers' own engines."""

    keys: list[bytes]


class Item(msgspec.Struct, frozen=True, array_like=True):
    key: bytes
    # What each node sends.
    sizes: list[Size]
    rows: Size


class Transfer(Message, frozen=True):
    """The next plan for the daemons' engine. Without an op it concatenates the nodes' data."""

    items: list[Item]
    dtype: str
    op: int | None


class Wanted(Message, frozen=True):
    """Requests that wait for nodes whose ranks have all joined. Each is a key and a submission."""

    requests: list[tuple[bytes, bytes]]
    nodes: list[int]


class Aborted(Message, frozen=True):
    """The sender's generation has ended, after `transfers` of them had crossed the network."""

    cause: int
    rank: int
    transfers: Size


class Departed(Message, frozen=True):
    """These ranks of one node have gone, after it had sent each node so many batches."""

    ranks: Annotated[list[Size], msgspec.Meta(min_length=1)]
    sent: dict[int, int]


class Dismissed(Message, frozen=True):
    """Every node has aborted, so none needs another any more."""


Decision = ReducedBatch | Delegate | Transfer | Wanted
HubMessage = Announce | Waiting | Decision | Set | Aborted | Departed | Dismissed
