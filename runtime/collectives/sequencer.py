"""Matches requests across nodes, and gives them one order. It runs on the hub, and is pure logic.

Engines match operations by their order alone, so nothing may reach one before this has placed it.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from shoal.runtime import _core
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.protocol import collectives
from shoal.runtime.protocol.collectives import Announcement, Item, ReducedData, Stall, Transfer

T = TypeVar("T")

# A larger result goes through the engine, since the hub would have to send it to every node.
MAX_RESULT_BYTES = 256 << 10
_BATCH_BYTES = 2 << 20
_NO_KEY = bytes(16)
_EAGER, _DELEGATED = int(_core.Route.EAGER), int(_core.Route.DELEGATED)
_MISMATCH, _ALLREDUCE = int(_core.Route.MISMATCH), int(_core.Kind.ALLREDUCE)
_JOIN_BEGINS, _JOIN_ENDS = map(
    collectives.allreduce_named, (collectives.JOIN_BEGINS, collectives.JOIN_ENDS)
)


@dataclass
class _Pending:
    serial: int
    nodes: dict[int, Announcement] = field(default_factory=dict)
    invited: set[int] = field(default_factory=set)


class Sequencer:
    def __init__(self, table: RankTable, fusion_bytes: int) -> None:
        self._table = table
        self._fusion_bytes = fusion_bytes
        self._serials = itertools.count()
        self._pending: dict[bytes, _Pending] = {}
        # Large requests wait here while the engine is busy, which is what lets them fuse.
        self._large: dict[tuple[str, int | None], list[Item]] = {}
        self._waiting: dict[int, list[Stall]] = {}
        self._joined: set[int] = set()

    def announce(self, node: int, announcements: list[Announcement]) -> list[collectives.Decision]:
        results, delegated = [], []
        for announcement in announcements:
            key = announcement.key
            if key not in self._pending:
                self._pending[key] = _Pending(next(self._serials))
            nodes = self._pending[key].nodes
            nodes[node] = announcement
            if announcement.what == _JOIN_BEGINS:
                self._joined.add(node)
            if len(nodes) < len(self._table.nodes):
                continue
            if announcement.what == _JOIN_ENDS:
                self._joined.clear()
            del self._pending[key]
            parts = [part for _, part in sorted(nodes.items())]
            if refusal := self._refusal(parts):
                results.append(ReducedData(key, refusal, refused=True))
            elif announcement.route == _DELEGATED:
                delegated.append(announcement)
            elif result := _eager_result(parts):
                results.append(result)
            else:
                self._hold(parts)
        decisions: list[collectives.Decision] = [
            collectives.ReducedBatch(batch)
            for batch in batches(results, lambda each: len(each.data))
        ]
        for plan in batches(delegated, lambda each: each.size, self._fusion_bytes):
            decisions.append(collectives.Delegate([each.key for each in plan]))
        return decisions + self._invitations() if self._joined else decisions

    def next_transfer(self) -> Transfer | None:
        """The oldest large request, fused with the others of its dtype and op."""
        if not self._large:
            return None
        dtype, op = group = next(iter(self._large))
        items = self._large.pop(group)
        plan = next(batches(items, lambda item: max(item.sizes), self._fusion_bytes))
        if rest := items[len(plan) :]:
            self._large[group] = rest
        return Transfer(plan, dtype, op)

    def note_waiting(self, node: int, stalls: list[Stall]) -> None:
        self._waiting[node] = stalls

    def stalls(self) -> list[Stall]:
        """What the whole job waits for, from the announcements and each node's latest waits."""
        found = []
        requests = {
            key: (hash(("hub", pending.serial)), next(iter(pending.nodes.values())).what)
            for key, pending in self._pending.items()
        }
        partial: dict[tuple[bytes, int], list[int]] = {}
        for node, stalls in sorted(self._waiting.items()):
            for stall in stalls:
                identity = hash((node, stall.identity))
                if stall.key == _NO_KEY:
                    found.append(stall._replace(identity=identity))
                else:
                    requests.setdefault(stall.key, (identity, stall.what))
                    partial[stall.key, node] = stall.missing
        for key, (identity, what) in requests.items():
            arrived = self._pending[key].nodes if key in self._pending else {}
            missing = [
                rank
                for node, ranks in enumerate(self._table.nodes)
                if node not in arrived
                for rank in partial.get((key, node), ranks)
            ]
            found.append(Stall(identity, key, what, missing))
        return found

    def _invitations(self) -> list[collectives.Decision]:
        """No rank on a node that has joined would otherwise learn of these requests."""
        wanted: dict[tuple[int, ...], list[tuple[bytes, bytes]]] = {}
        for key, pending in self._pending.items():
            first = next(iter(pending.nodes.values()))
            nodes = self._joined - pending.nodes.keys() - pending.invited
            if nodes and first.what not in (_JOIN_BEGINS, _JOIN_ENDS):
                pending.invited |= nodes
                wanted.setdefault(tuple(nodes), []).append((key, first.submission))
        return [
            collectives.Wanted(batch, list(nodes))
            for nodes, requests in wanted.items()
            for batch in batches(requests, lambda each: len(each[1]))
        ]

    def _refusal(self, parts: list[Announcement]) -> bytes | None:
        for part in parts:
            if part.route == _MISMATCH:
                return part.payload
        first = parts[0]
        for ranks, part in zip(self._table.nodes, parts, strict=True):
            if part.properties != first.properties:
                return _core.describe_mismatch(
                    first.what, first.properties, 0, part.properties, ranks[0]
                ).encode()
        return None

    def _hold(self, parts: list[Announcement]) -> None:
        first = parts[0]
        group = (first.dtype, first.op) if first.kind == _ALLREDUCE else ("uint8", None)
        item = Item(first.key, [part.size for part in parts], sum(part.rows for part in parts))
        self._large.setdefault(group, []).append(item)


def _eager_result(parts: list[Announcement]) -> ReducedData | None:
    """The result, if the data came with the announcements."""
    first = parts[0]
    if any(part.route != _EAGER for part in parts):
        return None
    payloads = [part.payload for part in parts]
    if first.kind == _ALLREDUCE:
        result = bytearray(first.size)
        _core.combine(first.dtype, first.op, payloads, result)
        return ReducedData(first.key, bytes(result))
    if sum(map(len, payloads)) > MAX_RESULT_BYTES:
        return None
    return ReducedData(first.key, b"".join(payloads), sum(part.rows for part in parts))


def batches(
    items: list[T], size: Callable[[T], int], limit: int = _BATCH_BYTES
) -> Iterator[list[T]]:
    """Cuts the list where the sizes would pass the limit. No batch is empty."""
    batch: list[T] = []
    total = 0
    for item in items:
        total += size(item)
        if batch and total > limit:
            yield batch
            batch, total = [], size(item)
        batch.append(item)
    if batch:
        yield batch
