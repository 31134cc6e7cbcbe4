"""The job's line of commits, as one rank writes, fetches and reads it."""

import zlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from shoal._elastic import arrays, resume
from shoal._elastic.group import Group
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed
from shoal._elastic.parts import PartReader, PartWriter
from shoal._elastic.resume import Plan, Source, Standing
from shoal._elastic.values import RANKS
from shoal._tables import keeping
from shoal.runtime.base.errors import HostsUpdatedInterrupt, StateError
from shoal.runtime.protocol.commits import (
    NO_COMMIT,
    Commit,
    Load,
    Name,
    Newest,
    Obtain,
    Reserve,
    Revert,
    Written,
)

_SAMPLE_BYTES = 16 << 10


class _Draft(NamedTuple):
    """A commit that this rank has copied its share of, once `wait` has returned."""

    commit: Commit
    memory: memoryview
    objects: dict[str, bytes]
    is_first_writer: bool
    wait: Callable[[], None]


class Journal:
    def __init__(self, group: Group) -> None:
        self.group = group
        # The commit that this rank last wrote or fetched, and a digest of a part of it.
        self.name: Name = NO_COMMIT
        self.mark = self.step = 0
        # The last one that all nodes had.
        self._shared: Name = NO_COMMIT
        # A copy in this process that is newer than those.
        self.private: Packed | None = None
        # Of decentralized state: its common part at the last commit, and the steps until then.
        self.common: Packed | None = None
        self.common_steps = 0
        # A commit whose copies go on behind training, with the test that their sources have not
        # changed. Its sequence number is not used again, even if it is dropped.
        self.lagging: tuple[_Draft, Callable[[], bool]] | None = None
        self.last_lagging = 0

    def write(
        self,
        packed: Packed,
        name: Name,
        step: int,
        parts: PartWriter | None = None,
        alone: bool = False,
        is_valid: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Returns once the commit is whole on every node, or if `alone` on this one.

        It is dropped unless it still `is_valid` after the copying.
        """
        draft = self._copy(packed, name, step, parts, alone)
        if not is_valid():
            return False
        self._seal(draft, alone)
        return True

    def begin_lagging(
        self,
        packed: Packed,
        name: Name,
        step: int,
        late: Collection[str],
        holds: Callable[[], bool],
    ) -> None:
        self.lagging = self._copy(packed, name, step, None, False, late), holds
        self.last_lagging = name[1]

    def finish_lagging(self) -> bool:
        """Collective. False if it is dropped, since some rank's arrays changed while it lasted."""
        assert self.lagging
        draft, holds = self.lagging
        self.drop_lagging()
        if self.group.highest([not holds()], "elastic copies") != [0]:
            return False
        self._seal(draft, alone=False)
        return True

    def drop_lagging(self) -> None:
        """The buffer is free for another use when this returns."""
        if lagging := self.lagging:
            self.lagging = None
            lagging[0].wait()

    def _copy(
        self,
        packed: Packed,
        name: Name,
        step: int,
        parts: PartWriter | None,
        alone: bool,
        late: Collection[str] = (),
    ) -> _Draft:
        group, layout = self.group, packed.layout()
        index, writers = (0, 1) if alone else group.place_in_node()
        header, objects = layout.header(), msgspec.msgpack.encode(packed.objects)
        commit = Commit(*name, layout.data_bytes, len(header), len(objects), step=step)
        size = max(commit.size, parts.place(commit.size) if parts else 0)
        _, memory = group.commits().ask(Reserve(name, size, layout.bulk_digest(), writers))
        commit = parts.write(commit, memory) if parts else commit
        wait = packed.copy_into(memory, layout, index, writers, late)
        if index == 0:
            memory[layout.data_bytes : commit.size] = header + objects
        return _Draft(commit, memory[:size], packed.objects, index == 0, wait)

    def _seal(self, draft: _Draft, alone: bool) -> None:
        group, commit, name = self.group, draft.commit, draft.commit.name
        group.commits().ask(Written(name, commit if draft.is_first_writer else None))
        if not alone:
            group.meet("elastic commit")
            self._shared = name
        self.name, self.step, self.private = name, commit.step or 0, None
        if commit.shard_count:
            keeping.settle()
        data = draft.memory[: commit.data_bytes]
        shards = draft.memory[commit.size :][-_SAMPLE_BYTES:]
        # Generators differ from one start to the next, which is no progress.
        pickles = b"".join(each for key, each in draft.objects.items() if key != RANKS)
        self.mark = zlib.crc32(pickles + data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:] + shards)

    def read(self, must_be_shared: bool) -> Packed:
        """Its arrays lie in the node's buffer, and are good until the commit after the next.

        With shards, this and loading it are collective, and it rolls the tables back.
        """
        held, memory = self.group.commits().ask(Newest())
        commit = held.commit
        if not commit or (must_be_shared and commit.name != self._shared):
            raise HostsUpdatedInterrupt  # Not all nodes have it, so they must fetch it first.
        header_end = commit.data_bytes + commit.header_bytes
        layout = Layout.parse(memory[commit.data_bytes : header_end])
        objects = msgspec.msgpack.decode(memory[header_end : commit.size], type=dict[str, bytes])
        if commit.shard_count:
            keeping.roll_back()
        fill = PartReader(self.group, commit, memory).fill if commit.part_count else None
        return Packed(objects, layout.views(memory, arrays.current()), fill=fill)

    def fetch(self, own: Standing, is_decentralized: bool) -> tuple[Plan, list[Standing]]:
        """Agrees on a plan, and brings its commit to the nodes that need it."""
        own = own._replace(commit=self.name, steps=self.common_steps)
        standings = self._take_stock(own, Newest())
        plan = resume.plan(standings, is_decentralized)
        if plan.source is Source.SURVIVORS:
            # Each node commits alone, so a rank that has not written must learn the count.
            self.name = self.name[0], plan.commit.sequence if plan.commit else 0
            return plan, standings
        if not plan.commit and plan.source is not Source.LIVE:
            standings = self._load_snapshot(own, standings)
            plan = resume.plan(standings, is_decentralized)
        commit = plan.commit
        self.name, self.step = (commit.name, commit.step or 0) if commit else (NO_COMMIT, 0)
        self._shared = self.name
        if plan.must_commit:  # Snapshots go by their sequence numbers, which must not fall.
            self.name = max(self.name, *(each.commit for each in standings))
        if plan.source is Source.COMMIT:
            self._transfer(plan, standings)
        if plan.source is not Source.START:
            self.private = None
        return plan, standings

    def fetch_behind_training(self, plan: Plan, standings: list[Standing]) -> None:
        if self.group.rank() in plan.fetching:
            self._obtain(plan, standings, waits=False)

    def _take_stock(self, own: Standing, request: Newest | Load) -> list[Standing]:
        held = self.group.commits().ask(request)[0] if self.group.is_first() else None
        return self.group.gather(own._replace(held=held), "elastic commits")

    def _load_snapshot(self, own: Standing, standings: list[Standing]) -> list[Standing]:
        """Each node checks only its own parts, so it may take several tries."""
        is_lost, table, before = resume.has_had_whole_commit(standings), self.group.nodes(), None
        is_sharded = resume.furthest(standings) is not None
        while self.group.settings().state_dir:
            load = Load(table.node_of(self.group.rank()), len(table.nodes), before)
            standings = self._take_stock(own, load)
            if resume.plan(standings, is_decentralized=False).commit:
                return standings
            if not (torn := resume.furthest(standings)):
                break
            is_lost, is_sharded, before = True, True, torn.sequence
        if is_lost:
            what = "some of the state's shards are" if is_sharded else "the state is"
            raise StateError(
                f"{what} lost, since the nodes that had the last commit and its copies went at "
                "once, and no --state-dir has a whole snapshot"
            )
        return standings

    def _transfer(self, plan: Plan, standings: list[Standing]) -> None:
        """A node serves only its newest commit, so all revert before any fetches."""
        group, rank = self.group, self.group.rank()
        assert plan.commit
        if rank in plan.reverting:
            group.commits().ask(Revert(plan.commit.name))
        if plan.reverting:
            group.meet("elastic state transfer")
        if rank in plan.fetching:
            self._obtain(plan, standings, waits=True)
        if plan.fetching:
            group.meet("elastic state transfer")

    def _obtain(self, plan: Plan, standings: list[Standing], waits: bool) -> None:
        holder = standings[plan.fetching[self.group.rank()]].held
        assert holder
        assert holder.source
        assert plan.commit
        self.group.commits().ask(Obtain(plan.commit, holder.source, waits))
