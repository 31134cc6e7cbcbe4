"""A worker's own copy of the rows that it uses, which it steps by itself in the geo mode."""

import os
import weakref
from collections.abc import Callable

import numpy as np

from shoal._tables import servers
from shoal._tables.servers import Array, Batch, Ids
from shoal.runtime import _core
from shoal.runtime.protocol.tables import Rule, Spec
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.shard_store import ShardStore
from shoal.torch.ps._embedding import Embedding, take_gradients
from shoal.torch.ps._feeds import Feed
from shoal.torch.ps._rows import Rows

_PULLED, _STEPPED, _STATE = ((0, number) for number in range(3))


class Replica(Feed):
    """A row is pulled at its first use after each exchange. Its optimizer state stays here."""

    def __init__(self, embeddings: list[Embedding], local_rule: Callable[[], Rule]) -> None:
        self.spec, self.rule = embeddings[0]._spec, Rule
        self._embeddings, self._local_rule = embeddings, local_rule
        arena = SharedArena()
        weakref.finalize(self, os.close, arena.descriptor)
        self._shard_store = ShardStore(arena)
        self._pulled, self._stepped = (self._table(each, self.spec) for each in (_PULLED, _STEPPED))
        # An exchange is under way, and the servers may not have its changes yet.
        self.wait_for_exchange: Callable[[], object] = lambda: None
        for each in embeddings:
            each._read = self.read

    def read(self, batch: Batch) -> Array:
        self._pull(batch.ids)
        return self._rows(self._stepped, batch.ids)

    def step(self) -> None:
        (batch, values), rule = take_gradients(self._embeddings), self._local_rule()
        self._pull(batch.ids)
        spec = rule.state_of(self.spec)
        state = self._table(_STATE, spec) if spec else None
        self._stepped.update(batch.ids, values, rule, state, 0)

    def take(self, workers: int) -> Rows:
        ids = np.frombuffer(self._pulled.ids(0, self._pulled.fresh_count, 0), np.int64)
        touched = (self._rows(self._stepped, ids) != self._rows(self._pulled, ids)).any(axis=1)
        batch = servers.current().sort(self.spec, ids[touched])
        change = self._rows(self._stepped, batch.ids) - self._rows(self._pulled, batch.ids)
        self.forget()
        return Rows(batch, change / workers)

    def forget(self) -> None:
        self._pulled.drop_fresh_rows()
        self._stepped.drop_fresh_rows()

    def _pull(self, ids: Ids) -> None:
        if lacking := self._pulled.lacking(ids):
            self.wait_for_exchange()
            batch = servers.current().sort(self.spec, np.frombuffer(lacking, np.int64))
            rows = servers.current().read(self.spec, batch)
            for table in (self._pulled, self._stepped):
                table.write(batch.ids, rows, 0)

    def _rows(self, table: _core.Table, ids: Ids) -> Array:
        rows = np.empty((len(ids), self.spec.width), self.spec.dtype)
        table.read(ids, rows, 0)
        return rows

    def _table(self, which: tuple[int, int], spec: Spec) -> _core.Table:
        return self._shard_store.open(which, spec).table
