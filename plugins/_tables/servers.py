"""Sends each row's request to the node that has it. This node's rows are reached where they lie."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal._collectives import handles, p2p, session
from shoal._collectives.p2p import CONCATENATE, Message, Round
from shoal.runtime import _core
from shoal.runtime.base.errors import PeerLost
from shoal.runtime.protocol.tables import MARK, Request, Rule, ShardName, Spec
from shoal.runtime.storage.shard_store import change
from shoal.runtime.storage.table_files import rows_at_once

R = TypeVar("R")
Ids = NDArray[np.int64]
Array = NDArray[Any]

# How often a wait for a table's lock looks for faults and signals, in seconds.
_LOOK_INTERVAL = 0.05
_IDS_AT_ONCE = 1 << 20
_numbers = itertools.count(1)


class Batch(NamedTuple):
    """Distinct ids by shard. `places` has each original id's index among them."""

    ids: Ids
    places: Ids
    counts: list[int]


class Servers:
    """The tables in one generation. `nodes` has the node of each shard."""

    def __init__(self, layout: int, nodes: Sequence[int]) -> None:
        self.layout, self.nodes = layout, nodes
        self.own_node = session.nodes().node_of(session.rank())
        self._queue = session.queue
        self._hosts = [ranks[0] for ranks in session.nodes().nodes]
        self.table = functools.cache(session.commits().open_table)

    def sort(self, spec: Spec, ids: Ids) -> Batch:
        distinct, places, counts = _core.sort_by_shard(ids, len(self.nodes), spec.is_dense)
        return Batch(np.frombuffer(distinct, np.int64), np.frombuffer(places, np.int64), counts)

    def read(self, spec: Spec, batch: Batch) -> Array:
        rows = np.empty((len(batch.ids), spec.width), spec.dtype)
        handles.wait(self.start("read", spec, batch, into=rows))
        return rows

    def start(
        self,
        action: Literal["read", "write", "update"],
        spec: Spec,
        batch: Batch,
        rows: Array | None = None,
        rule: Rule = Rule(),  # noqa: B008
        into: Array | None = None,
    ) -> int:
        """Returns a handle. `into` gets the rows as they are afterwards."""
        bounds = list(itertools.accumulate(batch.counts, initial=0))
        started = []
        # The other nodes work while this one does.
        for shard in sorted(range(len(self.nodes)), key=lambda s: self.nodes[s] == self.own_node):
            if count := batch.counts[shard]:
                part = slice(bounds[shard], bounds[shard + 1])
                request = Request((self.layout, shard), spec, action, count, into is not None, rule)
                given, wanted = (None if each is None else each[part] for each in (rows, into))
                started += self.send(self.nodes[shard], request, batch.ids[part], given, wanted)
        return handles.group(started)

    def send(
        self, node: int, request: Request, ids: Ids, rows: Array | None, into: Array | None
    ) -> list[int]:
        """The handle of a request to another node. One to this node ends here, and has none."""
        if node != self.own_node:
            data = ids if rows is None else b"".join([ids.data, rows.data])
            return [self._ask(node, request, data, bytearray() if into is None else into)]
        table, spec = self.table(request.shard, request.spec), request.rule.state_of(request.spec)
        state = self.table(request.shard, spec) if spec else None
        self._in_turn(request.spec, functools.partial(change, request, table, state, ids, rows))
        if into is not None:
            self._in_turn(request.spec, functools.partial(table.read, ids, into))
        return []

    def all_ids(self, spec: Spec) -> Ids:
        """Of the rows that have been written, in order."""
        found = [np.empty(0, np.int64)]
        for shard, node in enumerate(self.nodes):
            for start in itertools.count(0, _IDS_AT_ONCE):
                if node == self.own_node:
                    list_ids = functools.partial(
                        self.table((self.layout, shard), spec).ids, start, _IDS_AT_ONCE
                    )
                    data = self._in_turn(spec, list_ids)
                else:
                    request = Request((self.layout, shard), spec, "list", _IDS_AT_ONCE, start=start)
                    data = handles.wait(self._ask(node, request, b"", None))
                found.append(np.frombuffer(data, np.int64))
                if len(found[-1]) < _IDS_AT_ONCE:
                    break
        return np.unique(np.concatenate(found))

    def own_rows(
        self, shard: ShardName, spec: Spec, only_fresh: bool
    ) -> Iterator[tuple[Ids, Array]]:
        """Of a shard on this node, a few megabytes at a time. Nobody may be writing to it."""
        table, step = self.table(shard, spec), rows_at_once(spec)
        end = table.kept_count + table.fresh_count
        for start in range(table.kept_count if only_fresh else 0, end, step):
            ids = np.frombuffer(
                self._in_turn(spec, functools.partial(table.ids, start, step)), np.int64
            )
            rows = np.empty((len(ids), spec.width), spec.dtype)
            self._in_turn(spec, functools.partial(table.read, ids, rows))
            yield ids, rows

    def write(self, spec: Spec, ids: Ids, rows: Array) -> None:
        """Where an id comes twice, its last row counts."""
        step = rows_at_once(spec)
        for start in range(0, len(ids), step):
            batch = self.sort(spec, ids[start : start + step])
            ordered = np.empty((len(batch.ids), spec.width), spec.dtype)
            ordered[batch.places] = rows[start : start + step]
            handles.wait(self.start("write", spec, batch, ordered))

    def _ask(self, node: int, request: Request, data: Any, reply: Any) -> int:
        host = {self._hosts[node]: 1.0}
        message = Message(data, host, MARK + msgspec.msgpack.encode(request))
        rounds = [Round([message], host, CONCATENATE, reply)]
        name = f"{request.action} {next(_numbers)} of {request.spec.name}"
        return int(p2p.submit(_core.Kind.TABLE, b"", rounds, "tables", name, queue=self._queue))

    def _in_turn(self, spec: Spec, work: Callable[[float], R]) -> R:
        segment, place, identity = self._queue.segment, session.place_in_node()[0], 0
        try:
            while not segment.is_broken():
                try:
                    return work(_LOOK_INTERVAL)
                except _core.TableBusy:
                    identity = identity or next(_numbers)
                    what = f'the lock of table "{spec.name}", on the node of that rank'
                    segment.notice_mutex_wait(place, identity, what, self._hosts[self.own_node])
        finally:
            if identity:
                segment.notice_mutex_wait(place, 0, "", 0)
        raise PeerLost(f"table {spec.name!r} cannot be used: {segment.abort_reason()}")


_current: Servers | None = None


def current() -> Servers:
    return _current or install(session.generation(), range(len(session.nodes().nodes)))


def install(layout: int, nodes: Sequence[int]) -> Servers:
    global _current
    _current = Servers(layout, nodes)
    return _current


def _forget() -> None:
    global _current
    _current = None


session.after_rendezvous.append(_forget)
session.after_shutdown.append(_forget)
