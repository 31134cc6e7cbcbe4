"""The job's line of commits, as one rank writes, fetches and reads it."""

import zlib
from collections.abc import Callable

import msgspec

from shoal._elastic import arrays, resume
from shoal._elastic.group import Group
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed
from shoal._elastic.parts import PartReader, PartWriter
from shoal._elastic.resume import Plan, Source, Standing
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
        # Of per-rank state: its common part at the last commit, and the steps until then.
        self.common: Packed | None = None
        self.common_steps = 0

    def write(
        self,
        packed: Packed,
        sequence: int,
        step: int,
        parts: PartWriter | None = None,
        alone: bool = False,
        is_valid: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Returns once the commit is whole on every node, or if `alone` on this one.

        It is dropped unless it still `is_valid` after the copying.
        """
        group, layout = self.group, packed.layout()
        index, writers = (0, 1) if alone else group.place_in_node()
        name = group.generation(), sequence
        header, objects = layout.header(), msgspec.msgpack.encode(packed.objects)
        commit = Commit(*name, layout.data_bytes, len(header), len(objects), step=step)
        size = max(commit.size, parts.place(commit.size) if parts else 0)
        _, memory = group.commits().ask(Reserve(name, size, layout.bulk_digest(), writers))
        commit = parts.write(commit, memory) if parts else commit
        packed.copy_into(memory, layout, index, writers)
        if index == 0:
            memory[layout.data_bytes : commit.size] = header + objects
        if not is_valid():
            return False
        group.commits().ask(Written(name, commit if index == 0 else None))
        if not alone:
            group.meet("elastic commit")
            self._shared = name
        self.name, self.step, self.private = name, step, None
        if commit.shard_count:
            keeping.settle()
        data = memory[: layout.data_bytes]
        shards = memory[commit.size : size][-_SAMPLE_BYTES:]
        self.mark = zlib.crc32(objects + data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:] + shards)
        return True

    def read(self, must_be_shared: bool) -> Packed:
        """Its arrays lie in the node's buffer, and are good until the commit after the next.

        With shards, this and loading it are collective, and it rolls the tables back.
        """
        held, memory = self.group.commits().ask(Newest())
        commit = held.commit
        assert commit
        if must_be_shared and commit.name != self._shared:
            raise HostsUpdatedInterrupt  # A rank made it alone, so the others must fetch it first.
        header_end = commit.data_bytes + commit.header_bytes
        layout = Layout.parse(memory[commit.data_bytes : header_end])
        objects = msgspec.msgpack.decode(memory[header_end : commit.size], type=dict[str, bytes])
        if commit.shard_count:
            keeping.roll_back()
        fill = PartReader(self.group, commit, memory).fill if commit.part_count else None
        return Packed(objects, layout.views(memory, arrays.current()), fill=fill)

    def fetch(self, own: Standing, is_per_rank: bool) -> Plan:
        """Agrees on a plan, and brings its commit to the nodes that lack it."""
        own = own._replace(commit=self.name, steps=self.common_steps)
        standings = self._take_stock(own, Newest())
        plan = resume.plan(standings, is_per_rank)
        if plan.source is Source.SURVIVORS:
            # Each node commits alone, so a rank that has not written must learn the count.
            self.name = self.name[0], plan.commit.sequence if plan.commit else 0
            return plan
        if not plan.commit:
            standings = self._load_snapshot(own, standings)
            plan = resume.plan(standings, is_per_rank)
        commit = plan.commit
        self.name, self.step = (commit.name, commit.step or 0) if commit else (NO_COMMIT, 0)
        self._shared = self.name
        if plan.source is Source.COMMIT:
            self._transfer(plan, standings)
            self.private = None
        return plan

    def _take_stock(self, own: Standing, request: Newest | Load) -> list[Standing]:
        held = self.group.commits().ask(request)[0] if self.group.is_first() else None
        return self.group.gather(own._replace(held=held), "elastic commits")

    def _load_snapshot(self, own: Standing, standings: list[Standing]) -> list[Standing]:
        """Each node checks only its own parts, so it may take several tries."""
        is_lost, table, before = resume.has_had_whole_commit(standings), self.group.nodes(), None
        while self.group.settings().state_dir:
            load = Load(table.node_of(self.group.rank()), len(table.nodes), before)
            standings = self._take_stock(own, load)
            if resume.plan(standings, is_per_rank=False).commit:
                return standings
            if not (torn := resume.furthest(standings)):
                break
            is_lost, before = True, torn.sequence
        if is_lost:
            raise StateError(
                "some of the state's shards are lost, since the nodes that had them and their "
                "copies went at once, and no --state-dir has a whole snapshot"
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
            holder = standings[plan.fetching[rank]].held
            assert holder
            assert holder.source
            group.commits().ask(Obtain(plan.commit, holder.source))
        if plan.fetching:
            group.meet("elastic state transfer")
