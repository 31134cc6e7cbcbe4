"""How the daemon divides up the exchange, the shared memory that data crosses nodes through."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.runtime import _core
from shoal.runtime.protocol.collectives import ALIGNMENT, aligned

# A transfer moves in rounds, each through one slot. While one slot is on the network, the ranks
# fill the next and empty the last. Larger slots mean fewer pauses on the link, but a longer wait
# for the first and the last round.
SLOT_BYTES = 4 << 20
# The first is for a request that is opened, and the others take turns.
SLOTS = 4
EXCHANGE_BYTES = SLOTS * SLOT_BYTES + _core.INBOX_BYTES


class Item(NamedTuple):
    # What each node sends. A reduction has one entry for all.
    sizes: list[int]
    rows: int


class Transfer(NamedTuple):
    """A fused plan for the daemons' engine. Without an op it concatenates the nodes' data."""

    items: list[Item]
    dtype: str
    op: int | None
    # A bit for each node that has sent the start of its only item already.
    openers: int = 0


class Piece(NamedTuple):
    """A run of one item's bytes, and its place in the slot."""

    item: int
    offset: int
    size: int
    in_slot: int


@dataclass
class TransferRound:
    """`senders` each have `width` bytes of the slot, in order. A reduction has none."""

    width: int
    senders: list[int] = field(default_factory=list)
    contributions: list[Piece] = field(default_factory=list)
    deliveries: list[Piece] = field(default_factory=list)


def rounds(transfer: Transfer, node: int, slot_bytes: int = SLOT_BYTES) -> Iterator[TransferRound]:
    """Every node gets the same rounds, but for its own contributions."""
    sizes = [item.sizes for item in transfer.items]
    if transfer.op is not None:
        for pieces in _cut([each[0] for each in sizes], slot_bytes):
            yield TransferRound(_end(pieces), [], pieces, pieces)
        return
    senders = [index for index, column in enumerate(zip(*sizes, strict=True)) if any(column)]
    # Engines gather equal shares from all nodes, so one sender alone is better off broadcasting.
    senders = senders if len(senders) == 1 else list(range(len(sizes[0])))
    share = slot_bytes // len(senders) // ALIGNMENT * ALIGNMENT
    streams = [_cut([each[sender] for each in sizes], share) for sender in senders]
    starts = [list(itertools.accumulate(each, initial=0)) for each in sizes]
    while any(cuts := [next(stream, []) for stream in streams]):
        current = TransferRound(max(_end(pieces) for pieces in cuts if pieces), senders)
        for place, (sender, pieces) in enumerate(zip(senders, cuts, strict=True)):
            for item, offset, size, in_share in pieces:
                in_slot = place * current.width + in_share
                current.deliveries.append(Piece(item, starts[item][sender] + offset, size, in_slot))
                if sender == node:
                    current.contributions.append(Piece(item, offset, size, in_slot))
        yield current


def _cut(sizes: list[int], capacity: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    used = 0
    for item, size in enumerate(sizes):
        offset = 0
        while offset < size:
            pieces.append(Piece(item, offset, min(size - offset, capacity - used), used))
            offset += pieces[-1].size
            used = _end(pieces)
            if used == capacity:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces


def _end(pieces: list[Piece]) -> int:
    return aligned(pieces[-1].in_slot + pieces[-1].size)
