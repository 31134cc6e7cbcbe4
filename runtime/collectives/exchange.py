"""How the daemon divides up the exchange, the shared memory that data crosses nodes through."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.runtime import _core
from shoal.runtime.protocol.collectives import ReducedData, Transfer

# A transfer moves in rounds, each through one slot. While one slot is on the network, the ranks
# fill the next and empty the last. Larger slots mean fewer pauses on the link, but a longer wait
# for the first and the last round.
SLOT_BYTES = 4 << 20
SLOTS = 3
_TRAY_BYTES = 1 << 20
EXCHANGE_BYTES = SLOTS * SLOT_BYTES + 2 * _TRAY_BYTES

_ALIGNMENT = 64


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
        for pieces in _cut([each[node] for each in sizes], slot_bytes):
            yield TransferRound(_end(pieces), [], pieces, pieces)
        return
    senders = [index for index, column in enumerate(zip(*sizes, strict=True)) if any(column)]
    # Engines gather equal shares from all nodes, so one sender alone is better off broadcasting.
    senders = senders if len(senders) == 1 else list(range(len(sizes[0])))
    share = slot_bytes // len(senders) // _ALIGNMENT * _ALIGNMENT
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
    return _aligned(pieces[-1].in_slot + pieces[-1].size)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Inbox:
    """Hands small results to the ranks, who empty one tray while this fills the other."""

    def __init__(self, gateway: _core.Gateway) -> None:
        self._gateway = gateway
        self._memory = memoryview(gateway)
        self._tray = 0
        self._used = 0
        # The log position at which each tray has been read.
        self._read_at = [0, 0]

    def deliver(self, results: list[tuple[_core.Matched, ReducedData]]) -> None:
        windows: dict[bool, list[tuple[_core.Matched, int, int, int, int, int, bool]]]
        windows = {False: [], True: []}

        def flush() -> None:
            for refused, route in ((False, _core.Route.DELIVER), (True, _core.Route.REFUSE)):
                if windows[refused]:
                    self._read_at[self._tray] = self._gateway.append(route, windows[refused])
                    windows[refused] = []

        for matched, result in results:
            size = len(result.data)
            if self._used + size > _TRAY_BYTES:
                flush()
                self._tray, self._used = 1 - self._tray, 0
                self._gateway.wait_until_run(self._read_at[self._tray])
            start = SLOTS * SLOT_BYTES + self._tray * _TRAY_BYTES + self._used
            self._memory[start : start + size] = result.data
            self._used += _aligned(size)
            windows[result.refused].append((matched, 0, size, start, size, result.rows, True))
        flush()
