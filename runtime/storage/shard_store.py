"""A node's shards of all tables, and its copies of other nodes'. They outlast generations."""

import os
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from shoal.runtime import _core
from shoal.runtime.base.errors import MismatchError
from shoal.runtime.protocol.commits import NO_COMMIT, Commit, Name
from shoal.runtime.protocol.tables import Opened, Request, ShardListing, ShardName, Spec
from shoal.runtime.storage.arena import SharedArena

# Nobody holds a table's lock at a commit, unless a script's own thread goes on reading.
PATIENCE = 10.0
# Between commits, this share of the node's own rows can change before it needs new pages, which
# cost more than the rest of an update. That memory is never given back.
_SPARE_SHARE = 0.25


@dataclass
class Stored:
    spec: Spec
    allocations: Opened
    table: _core.Table


@dataclass
class _Shard:
    tables: dict[str, Stored] = field(default_factory=dict)
    # The commit that its kept rows are from.
    kept_at: Name = NO_COMMIT


class ShardStore:
    """Any thread may call any method. A table is made when it is first asked for."""

    def __init__(self, arena: SharedArena) -> None:
        self._arena = arena
        self._shards: dict[ShardName, _Shard] = {}
        self._lock = threading.Lock()
        # Held while kept rows change, or are being written to a snapshot.
        self.settling = threading.Lock()

    def open(self, shard: ShardName, spec: Spec) -> Stored:
        with self._lock:
            tables = self._shards.setdefault(shard, _Shard()).tables
            if spec.name not in tables:
                allocations = Opened(self._allocate(), self._allocate())
                tables[spec.name] = self._map(spec, allocations)
            stored = tables[spec.name]
        if stored.spec != spec:
            raise MismatchError(f"the servers have the table {stored.spec}, and not {spec}")
        return stored

    def tables_in(self, shard: ShardName) -> list[Stored]:
        """Each is a view of its own."""
        with self._lock:
            tables = list(self._shards.get(shard, _Shard()).tables.values())
        return [self._map(each.spec, each.allocations) for each in tables]

    def listing(self) -> ShardListing:
        with self._lock:
            shards = self._shards.items()
            return ShardListing(
                [(name, [t.spec for t in each.tables.values()]) for name, each in shards]
            )

    def settle(self, commit: Commit | None, rolls_back: bool) -> None:
        """A shard that is not at that commit yet has its changes, and no others, as fresh rows."""
        self.keep_only(commit.shards if commit else ())
        for place in commit.shards if commit else ():
            assert commit
            with self._lock:  # One with no table yet is at this commit too.
                shard = self._shards.setdefault(place, _Shard())
            for name, stored in list(shard.tables.items()):
                if shard.kept_at != commit.name:
                    is_own = place == commit.shards[0]
                    stored.table.keep_fresh_rows(_SPARE_SHARE * is_own, PATIENCE)
                if rolls_back:
                    # A new allocation has a free lock, and is out of an earlier generation's reach.
                    self._arena.free([stored.allocations.fresh])
                    allocations = Opened(stored.allocations.kept, self._allocate())
                    shard.tables[name] = self._map(stored.spec, allocations)
            shard.kept_at = commit.name

    def keep_only(self, names: Collection[ShardName], in_background: bool = False) -> None:
        with self._lock:
            dropped = [self._shards.pop(name) for name in list(self._shards) if name not in names]
        allocations = [each.allocations for shard in dropped for each in shard.tables.values()]
        offsets = [offset for each in allocations for offset in (each.kept, each.fresh)]
        self._arena.free(offsets, in_background, dropped)

    def _allocate(self) -> int:
        return self._arena.allocate(_core.TABLE_ALLOCATION_BYTES, os.getpid())

    def _map(self, spec: Spec, allocations: Opened) -> Stored:
        return Stored(spec, allocations, map_table(self._arena.descriptor, allocations, spec))


def map_table(descriptor: int, allocations: Opened, spec: Spec) -> _core.Table:
    form = (spec.dtype == "float64", spec.width, spec.seed, spec.spread)
    return _core.Table(descriptor, allocations.kept, allocations.fresh, *form)


def change(
    request: Request,
    table: _core.Table,
    state: _core.Table | None,
    ids: Any,
    rows: Any,
    seconds: float,
) -> None:
    """Raises TableBusy, having changed nothing, if the table stays locked for that long."""
    if request.action == "write":
        table.write(ids, rows, seconds)
    elif request.action == "update":
        table.update(ids, rows, request.rule, state, seconds)
