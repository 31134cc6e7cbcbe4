"""Puts each rank's shards into a commit, with a copy on another node, and deals them out again."""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._collectives import handles, session
from shoal._collectives.objects import allgather_object
from shoal._collectives.team import Team
from shoal._tables import keeping
from shoal.runtime.base.errors import StateError
from shoal.runtime.protocol.commits import Commit, Newest, Part, aligned
from shoal.runtime.protocol.tables import ShardName
from shoal.torch.elastic._packing import Layout, Packed
from shoal.torch.elastic._shards import Piece

_LENGTH_BYTES = 8
# A tensor's name, and a box's offset and shape.
_Box = tuple[str, tuple[int, ...], tuple[int, ...]]


class _Entry(NamedTuple):
    common_bytes: int
    part_bytes: int
    is_leaving: bool
    may_save: bool
    must_save: bool
    token: str
    newest: Commit | None


class PartWriter:
    """All ranks make one together. It decides where each part goes."""

    def __init__(self, pieces: dict[str, Piece], common_bytes: int, must_save: bool) -> None:
        self._packed = Packed(
            tensors={_label(name, each): each.tensor for name, each in pieces.items()}
        )
        self._layout = Layout.of(self._packed.tensors)
        header = self._layout.header()
        self._prefix = len(header).to_bytes(_LENGTH_BYTES, "little") + header
        held, _ = session.commits().ask(Newest())
        wishes = (
            held.is_leaving,
            held.may_save,
            held.must_save or must_save,
            secrets.token_hex(4),
            held.commit,
        )
        own = _Entry(common_bytes, len(self._prefix) + self._layout.data_bytes, *wishes)
        entries = allgather_object(own, "elastic shards")
        is_saved = all(each.may_save for each in entries) or any(each.must_save for each in entries)
        self.snapshot_id = entries[0].token if is_saved else ""
        nodes = session.nodes().nodes
        self._replica_holders = choose_replica_holders(
            nodes, [entries[ranks[0]].is_leaving for ranks in nodes]
        )
        self._newest = [entries[ranks[0]].newest for ranks in nodes]
        here = nodes[session.nodes().node_of(session.rank())]
        self.parts: dict[int, Part] = {}
        self.end = entries[here[0]].common_bytes
        for owner, entry in enumerate(entries):
            if owner in here or not self._replica_holders[owner].isdisjoint(here):
                self.parts[owner] = Part(
                    owner, aligned(self.end), entry.part_bytes, owner not in here
                )
                self.end = aligned(self.end) + entry.part_bytes

    def write(self, memory: memoryview) -> None:
        rank = session.rank()
        own = _memory_of(self.parts[rank], memory)
        own[: len(self._prefix)] = self._prefix
        self._packed.copy_into(own[len(self._prefix) :], self._layout, 0, 1)
        sent = dict.fromkeys(self._replica_holders[rank], _as_tensor(own))
        kept = (part for part in self.parts.values() if rank in self._replica_holders[part.owner])
        into = {part.owner: _as_tensor(_memory_of(part, memory)) for part in kept}
        handles.wait_for_all(_team().exchange(sent, into))

    def copy_tables(self) -> tuple[ShardName, ...]:
        """A node's shard goes to the nodes that keep its first rank's part."""
        table = session.nodes()
        replica_holders = [
            set(map(table.node_of, self._replica_holders[ranks[0]])) for ranks in table.nodes
        ]
        return keeping.replicate(replica_holders, self._newest)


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

    def __init__(self, commit: Commit, memory: memoryview) -> None:
        self._held: dict[_Box, Tensor] = {}
        for part in commit.parts:
            file = _memory_of(part, memory)
            start = _LENGTH_BYTES + int.from_bytes(file[:_LENGTH_BYTES], "little")
            for label, tensor in (
                Layout.parse(file[_LENGTH_BYTES:start]).views(file[start:]).items()
            ):
                name, _, offset = label.rpartition("@")
                corner = tuple(int(each) for each in offset.split(",") if each)
                self._held[name, corner, tuple(tensor.shape)] = tensor
        is_first = session.place_in_node()[0] == 0
        everyone = allgather_object(list(self._held) if is_first else [], "elastic holdings")
        # For each name, its boxes and the rank to ask for each.
        self._holders: dict[str, dict[_Box, int]] = {}
        for ranks in session.nodes().nodes:
            for box in everyone[ranks[0]]:
                holder = session.rank() if box in self._held else ranks[session.rank() % len(ranks)]
                self._holders.setdefault(box[0], {})[box] = holder

    def fill(self, wanted: list[tuple[str, Piece]]) -> None:
        requests: dict[int, list[tuple[_Box, tuple[slice, ...]]]] = {}
        targets: dict[int, list[Tensor]] = {}
        for name, (offset, tensor) in wanted:
            missing = tensor.numel()
            for box, holder in self._holders.get(name, {}).items():
                if overlap := _overlap(box, offset, tensor.shape):
                    missing -= (target := tensor[overlap[1]]).numel()
                    if holder == session.rank():
                        target.copy_(self._held[box][overlap[0]])
                    else:
                        requests.setdefault(holder, []).append((box, overlap[0]))
                        targets.setdefault(holder, []).append(target)
            if missing:
                raise StateError(f"the saved shards of {name} do not make up this rank's")
        everyone = allgather_object(requests, "elastic requests")
        asked = {rank: theirs.get(session.rank(), []) for rank, theirs in enumerate(everyone)}
        team = _team()
        # One tensor for each peer at a time, which bounds the copies and the requests in flight.
        for turn in range(max([*map(len, asked.values()), *map(len, targets.values())])):
            boxes = {rank: each[turn] for rank, each in asked.items() if turn < len(each)}
            sent = {rank: self._held[box][where] for rank, (box, where) in boxes.items()}
            into = {rank: each[turn] for rank, each in targets.items() if turn < len(each)}
            handles.wait_for_all(team.exchange(sent, into))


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


def _as_tensor(memory: memoryview) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


def _team() -> Team:
    return Team(range(session.size()), "elastic shards")
