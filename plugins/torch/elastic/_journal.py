"""The job's line of commits, as one rank writes, fetches and reads it."""

import zlib
from collections.abc import Callable

import msgspec

from shoal._collectives import session
from shoal._collectives.meeting import meet
from shoal._collectives.objects import allgather_object
from shoal._tables import keeping
from shoal.runtime.base.errors import HostsUpdatedInterrupt, StateError
from shoal.runtime.protocol.commits import (
    NO_COMMIT,
    Commit,
    Held,
    Load,
    Name,
    Newest,
    Obtain,
    Reserve,
    Revert,
    Written,
)
from shoal.torch.elastic._packing import Layout, Packed
from shoal.torch.elastic._parts import PartReader, PartWriter

_SAMPLE_BYTES = 16 << 10


class Journal:
    def __init__(self) -> None:
        # The commit that this rank last wrote or fetched, and a digest of a part of it.
        self.name: Name = NO_COMMIT
        self.mark = self.step = 0
        # The last one that all nodes had.
        self._shared: Name = NO_COMMIT

    def write(
        self,
        packed: Packed,
        sequence: int,
        step: int,
        alone: bool = False,
        is_last: bool = False,
        is_valid: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Returns once the commit is whole on every node, or if `alone` on this one.

        It is dropped unless it still `is_valid` after the copying.
        """
        commits, (index, writers) = session.commits(), (0, 1) if alone else session.place_in_node()
        layout, name = Layout.of(packed.tensors), (session.generation(), sequence)
        header, objects = layout.header(), msgspec.msgpack.encode(packed.objects)
        commit = Commit(*name, layout.data_bytes, len(header), len(objects), step=step)
        has_tables = bool(keeping.users) and not alone
        parts = (
            PartWriter(packed.pieces, commit.size, is_last) if packed.pieces or has_tables else None
        )
        size = max(commit.size, parts.end if parts else 0)
        _, memory = commits.ask(Reserve(name, size, layout.bulk_digest(), writers))
        if parts:
            parts.write(memory)
            placed = {"parts": tuple(parts.parts.values()), "snapshot_id": parts.snapshot_id}
            commit = msgspec.structs.replace(commit, part_count=session.size(), **placed)
        packed.copy_into(memory, layout, index, writers)
        if parts and has_tables:
            commit = msgspec.structs.replace(
                commit, shard_count=len(session.nodes().nodes), shards=parts.copy_tables()
            )
        if index == 0:
            memory[layout.data_bytes : commit.size] = header + objects
        if not is_valid():
            return False
        commits.ask(Written(name, commit if index == 0 else None))
        if not alone:
            meet("elastic commit")
            self._shared = name
        self.name, self.step = name, step
        if has_tables:
            keeping.settle()
        data = memory[: layout.data_bytes]
        shards = memory[commit.size : size][-_SAMPLE_BYTES:]
        self.mark = zlib.crc32(objects + data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:] + shards)
        return True

    def read(self, must_be_shared: bool) -> Packed:
        """Its tensors lie in the node's buffer, and are good until the commit after the next.

        With shards, this and loading it are collective, and it rolls the tables back.
        """
        held, memory = session.commits().ask(Newest())
        assert held.commit
        if must_be_shared and held.commit.name != self._shared:
            raise HostsUpdatedInterrupt  # A rank made it alone, so the others must fetch it first.
        header_end = held.commit.data_bytes + held.commit.header_bytes
        layout = Layout.parse(memory[held.commit.data_bytes : header_end])
        objects = msgspec.msgpack.decode(
            memory[header_end : held.commit.size], type=dict[str, bytes]
        )
        if held.commit.shard_count:
            keeping.roll_back()
        fill = PartReader(held.commit, memory).fill if held.commit.part_count else None
        return Packed(objects, layout.views(memory), fill=fill)

    def catch_up(self) -> None:
        """Where each node commits alone, a rank that has not written must learn the count."""
        holdings, _ = _take_stock(Newest() if session.place_in_node()[0] == 0 else None)
        self.name = self.name[0], max(_name(held.commit)[1] for held in holdings.values())

    def fetch(self, is_ahead: bool) -> Commit | None:
        """Brings the newest whole commit to nodes that lack it. None if none is to be used."""
        is_first = session.place_in_node()[0] == 0
        holdings, is_ahead = _take_stock(Newest() if is_first else None, is_ahead)
        best = _newest_whole(holdings) or _load_snapshot(holdings, self.name != NO_COMMIT)
        self.name, self.step = (best.name, best.step or 0) if best else (NO_COMMIT, 0)
        self._shared = self.name
        if best is None or is_ahead:
            return None
        if any(_name(held.commit) != best.name for held in holdings.values()):
            for step in (_revert, _obtain):
                if is_first:
                    step(best, holdings)
                meet("elastic state transfer")
        return best


_Holdings = dict[int, Held]


def _take_stock(request: Newest | Load | None, is_ahead: bool = False) -> tuple[_Holdings, bool]:
    """What each node holds, by its first rank, and whether rank 0 is ahead."""
    own = session.commits().ask(request)[0] if request else None
    everyone = allgather_object((own, is_ahead), "elastic commits")
    return {rank: held for rank, (held, _) in enumerate(everyone) if held}, everyone[0][1]


def _commits_in(held: Held) -> list[Commit]:
    return [each for each in (held.commit, held.previous) if each]


def _newest_whole(holdings: _Holdings) -> Commit | None:
    commits = [each for held in holdings.values() for each in _commits_in(held)]
    owners: dict[Name, set[object]] = {each.name: set() for each in commits}
    for commit in commits:
        owners[commit.name].update([part.owner for part in commit.parts], commit.shards)
    whole = (
        each for each in commits if len(owners[each.name]) >= each.part_count + each.shard_count
    )
    return max(whole, key=_name, default=None)


def _load_snapshot(holdings: _Holdings, has_seen_commit: bool) -> Commit | None:
    """Updates `holdings`. Each node checks only its own parts, so it may take several tries."""
    newest = max(_name(held.commit)[1] for held in holdings.values())
    # A first commit that no rank has seen whole was cut short, before any step.
    is_lost = newest > 1 or (newest == 1 and any(allgather_object(has_seen_commit, "elastic loss")))
    nodes, before = list(holdings), None
    while session.settings().state_dir:
        own = nodes.index(session.rank()) if session.rank() in nodes else None
        holdings |= _take_stock(None if own is None else Load(own, len(nodes), before))[0]
        if best := _newest_whole(holdings):
            return best
        if not (before := max(_name(held.commit)[1] for held in holdings.values())):
            break
        is_lost = True
    if is_lost:
        raise StateError(
            "some of the state's shards are lost, since the nodes that had them and their copies "
            "went at once, and no --state-dir has a whole snapshot"
        )
    return None


def _revert(best: Commit, holdings: _Holdings) -> None:
    if _name(holdings[session.rank()].previous) == best.name:
        session.commits().ask(Revert(best.name))


def _obtain(best: Commit, holdings: _Holdings) -> None:
    holders = {
        r: held for r, held in holdings.items() if best.name in map(_name, _commits_in(held))
    }
    if session.rank() not in holders:
        source = list(holders.values())[session.rank() % len(holders)].source
        assert source
        session.commits().ask(Obtain(best, source))


def _name(commit: Commit | None) -> Name:
    return commit.name if commit else NO_COMMIT
