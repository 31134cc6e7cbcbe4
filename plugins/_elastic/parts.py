"""Puts each rank's shards into a commit, with a copy on another node, and deals them out again."""

import math
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from shoal._elastic import arrays
from shoal._elastic.arrays import Piece
from shoal._elastic.group import Group
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed
from shoal._tables import keeping
from shoal.runtime.base.errors import StateError
from shoal.runtime.protocol.commits import Commit, Held, Newest, Part, aligned

_LENGTH_BYTES = 8
# An array's name, and a box's offset and shape.
_Box = tuple[str, tuple[int, ...], tuple[int, ...]]


class _Entry(NamedTuple):
    common_bytes: int
    part_bytes: int
    held: Held
    must_save: bool
    token: str


class PartWriter:
    """Serves one commit. All ranks call `place`, and then `write`."""

    def __init__(self, group: Group, packed: Packed, has_tables: bool, must_save: bool) -> None:
        self._group, self._has_tables, self._must_save = group, has_tables, must_save
        self._own = Packed(
            tensors={_label(name, each): each.array for name, each in packed.pieces.items()}
        )
        self._layout = self._own.layout()
        header = self._layout.header()
        self._prefix = len(header).to_bytes(_LENGTH_BYTES, "little") + header
        self._parts: dict[int, Part] = {}

    def place(self, common_bytes: int) -> int:
        """Decides where each part goes, and returns the size that this node's buffer needs."""
        group, nodes = self._group, self._group.nodes().nodes
        held, _ = group.commits().ask(Newest())
        sizes = common_bytes, len(self._prefix) + self._layout.data_bytes
        own = _Entry(*sizes, held, held.must_save or self._must_save, secrets.token_hex(4))
        entries = group.gather(own, "elastic shards")
        is_saved = all(e.held.may_save for e in entries) or any(e.must_save for e in entries)
        self._snapshot_id = entries[0].token if is_saved else ""
        self._held = [entries[ranks[0]].held for ranks in nodes]
        self._holders = choose_replica_holders(nodes, [each.is_leaving for each in self._held])
        here = nodes[group.nodes().node_of(group.rank())]
        end = entries[here[0]].common_bytes
        for owner, entry in enumerate(entries):
            if owner in here or not self._holders[owner].isdisjoint(here):
                self._parts[owner] = Part(owner, aligned(end), entry.part_bytes, owner not in here)
                end = aligned(end) + entry.part_bytes
        return end

    def write(self, commit: Commit, memory: memoryview) -> Commit:
        """Returns the commit with its parts."""
        rank, table = self._group.rank(), self._group.nodes()
        own = _memory_of(self._parts[rank], memory)
        own[: len(self._prefix)] = self._prefix
        self._own.copy_into(own[len(self._prefix) :], self._layout, 0, 1)
        files = {
            owner: self._own.arrays.view(_memory_of(part, memory), "U8", (part.size,))
            for owner, part in self._parts.items()
        }
        into = {owner: file for owner, file in files.items() if rank in self._holders[owner]}
        self._group.exchange(dict.fromkeys(self._holders[rank], files[rank]), into)
        placed = {"parts": tuple(self._parts.values()), "snapshot_id": self._snapshot_id}
        commit = msgspec.structs.replace(commit, part_count=table.size, **placed)
        if not self._has_tables:
            return commit
        # A node's shard goes to the nodes that keep its first rank's part.
        holders = [set(map(table.node_of, self._holders[ranks[0]])) for ranks in table.nodes]
        shards = keeping.replicate(holders, [each.commit for each in self._held])
        return msgspec.structs.replace(commit, shard_count=len(table.nodes), shards=shards)


def choose_replica_holders(
    nodes: Sequence[Sequence[int]], are_leaving: list[bool]
) -> list[set[int]]:
    """For each rank, those that keep a copy: one on the next node that is not about to leave."""
    replica_holders = []
    for node, ranks in enumerate(nodes):
        others = [(node + step) % len(nodes) for step in range(1, len(nodes))]
        staying = [other for other in others if not are_leaving[other]]
        # If all leave, any one of them may be kept until a new node has the state.
        chosen = others if all(are_leaving) else (staying or others)[:1]
        for place in range(len(ranks)):
            replica_holders.append({nodes[other][place % len(nodes[other])] for other in chosen})
    return replica_holders


class PartReader:
    """All ranks make one together, and call `fill` together."""

    def __init__(self, group: Group, commit: Commit, memory: memoryview) -> None:
        self._group, self._arrays, rank = group, arrays.current(), group.rank()
        self._held: dict[_Box, Any] = {}
        for part in commit.parts:
            file = _memory_of(part, memory)
            start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
            layout = Layout.parse(file[_LENGTH_BYTES:start])
            for label, array in layout.views(file[start:], self._arrays).items():
                name, _, offset = label.rpartition("@")
                corner = tuple(int(each) for each in offset.split(",") if each)
                self._held[name, corner, tuple(array.shape)] = array
        everyone = group.gather(list(self._held) if group.is_first() else [], "elastic holdings")
        # For each name, its boxes and the rank to ask for each.
        self._holders: dict[str, dict[_Box, int]] = {}
        for ranks in group.nodes().nodes:
            for box in everyone[ranks[0]]:
                holder = rank if box in self._held else ranks[rank % len(ranks)]
                self._holders.setdefault(box[0], {})[box] = holder

    def fill(self, wanted: list[tuple[str, Piece]]) -> None:
        group = self._group
        requests: dict[int, list[tuple[_Box, tuple[slice, ...]]]] = {}
        targets: dict[int, list[Any]] = {}
        for name, (offset, array) in wanted:
            missing = math.prod(array.shape)
            for box, holder in self._holders.get(name, {}).items():
                if overlap := _overlap(box, offset, array.shape):
                    missing -= math.prod((target := array[overlap[1]]).shape)
                    if holder == group.rank():
                        self._arrays.copy(target, self._held[box][overlap[0]])
                    else:
                        requests.setdefault(holder, []).append((box, overlap[0]))
                        targets.setdefault(holder, []).append(target)
            if missing:
                raise StateError(f"the saved shards of {name} do not make up this rank's")
        everyone = group.gather(requests, "elastic requests")
        asked = {rank: theirs.get(group.rank(), []) for rank, theirs in enumerate(everyone)}
        # One array for each peer at a time, which bounds the copies and the requests in flight.
        for turn in range(max([*map(len, asked.values()), *map(len, targets.values())])):
            boxes = {rank: each[turn] for rank, each in asked.items() if turn < len(each)}
            sent = {rank: self._held[box][where] for rank, (box, where) in boxes.items()}
            into = {rank: each[turn] for rank, each in targets.items() if turn < len(each)}
            group.exchange(sent, into)


def _overlap(
    box: _Box, offset: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """As indices into the first box, and into the second."""
    _, their_offset, their_shape = box
    spans = [
        (max(a, b), min(a + m, b + n))
        for a, m, b, n in zip(their_offset, their_shape, offset, shape, strict=True)
    ]
    if math.prod(max(0, end - start) for start, end in spans) == 0:
        return None
    first, second = (
        tuple(slice(start - at, end - at) for (start, end), at in zip(spans, corner, strict=True))
        for corner in (their_offset, offset)
    )
    return first, second


def _label(name: str, piece: Piece) -> str:
    return f"{name}@{','.join(map(str, piece.offset))}"


def _memory_of(part: Part, memory: memoryview) -> memoryview:
    return memory[part.offset : part.offset + part.size]
