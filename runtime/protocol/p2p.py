"""What one daemon sends straight to another."""

import itertools
from typing import Annotated, NamedTuple

import msgspec

from shoal.runtime import _core
from shoal.runtime.protocol.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]


class Label(NamedTuple):
    """As in cpp/p2p/chunk.h."""

    key: bytes
    serial: Size
    total_bytes: Size
    rows: Size
    source: Size
    opens: bool
    spoils: bool
    for_daemon: bool
    note: bytes


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    # What the receipt is to say once the chunk has been read. None asks for no receipt.
    number: int | None
    label: Label
    # The ranks of the receiving node, and the weight for each.
    recipients: dict[int, float]
    data: bytes


class Batch(Message, frozen=True):
    chunks: list[Chunk]
    receipts: list[int]


# Above any rank's own.
_serials = itertools.count(1 << 62)


def reply_to(
    request: Label, host: int, data: memoryview, problem: str = ""
) -> list[tuple[int, Chunk]]:
    """A daemon's answer in the name of its rank `host`, as chunks with their recipient."""
    rank, size = request.source, max(len(data), len(problem))
    label = Label(request.key, next(_serials), size, 0, host, True, bool(problem), False, b"")
    data = memoryview(problem.encode()) if problem else data
    return [
        (
            rank,
            Chunk(
                None,
                label._replace(opens=not at),
                {rank: 1.0},
                bytes(data[at : at + _core.CHUNK_BYTES]),
            ),
        )
        for at in range(0, max(1, len(data)), _core.CHUNK_BYTES)
    ]
