"""Where a simulation plugs into the real commit protocol. No other file knows its insides."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import greenlet
import msgspec
import numpy as np

from shoal._elastic import arrays as real_arrays
from shoal._elastic import bookmarks
from shoal._elastic.object_state import ObjectState
from shoal._elastic.resume import Standing
from shoal.runtime.base.settings import Settings
from shoal.runtime.client.commits import CommitClient
from shoal.runtime.protocol.commits import Denied, Held, Obtain, Source
from shoal.runtime.storage.store import CommitStore

SETTINGS = Settings()


class Training:
    """A real ObjectState, and what `elastic.run` does with it."""

    def __init__(self, group, values, per_rank=()):
        self.state = ObjectState(**values)
        self.state.decentralize(*per_rank)
        self.state._journal.group = group
        # One that never votes: the simulation says when to commit.
        self.state._pacer = SimpleNamespace(countdown=-1)
        self._standing = Standing()

    @property
    def is_survivor(self):
        return self._standing.is_survivor

    def resume(self):
        self.state._fetch(self._standing, has_regrouped=True)()
        self._standing = Standing(is_survivor=True)

    def note_interruption(self, has_faulted, wants_rollback=False):
        self.state._note_interruption("the ranks differed" * wants_rollback)
        wants_rollback |= self._standing.wants_rollback
        self._standing = self._standing._replace(
            has_faulted=has_faulted, wants_rollback=wants_rollback
        )


class Store:
    """A node's real CommitStore, and a model of the daemon that serves it."""

    def __init__(self, id):
        self._source = Source(str(id), 0, b"")
        self._store = CommitStore(SETTINGS, print, shard_store=None)
        self._checkpoints = self._store.checkpoints

    @property
    def newest(self):
        return self._checkpoints.newest and self._checkpoints.newest[0]

    def client(self, pause, reach):
        """`pause` lets others run. `reach` gives the Store with an id, unless it is cut off."""

        def ask(request):
            pause()
            if isinstance(request, Obtain) and not request.waits:
                reply = self._obtain_quietly(request, reach)
            elif isinstance(request, Obtain):
                reply = self._obtain(request, pause, reach)
            else:
                reply = self._store.answer(request)
            if isinstance(reply, Denied):
                return reply, []
            buffers = [] if reply.buffer is None else [self._checkpoints.descriptors[reply.buffer]]
            return msgspec.structs.replace(reply, source=self._source), list(map(os.dup, buffers))

        client = CommitClient("simulated", SETTINGS)
        client._ask_daemon = ask
        return client

    def close(self):
        for descriptor in self._checkpoints.descriptors:
            os.close(descriptor)

    def _obtain_quietly(self, request, reach):
        """It either ends at once, or is given up."""
        source = reach(int(request.source.address))
        if request.commit.sequence % 2 and source and source.newest.name == request.commit.name:
            return self._obtain(request, lambda: None, reach)
        self._checkpoints.blank(request.commit.size)
        return Held()

    def _obtain(self, request, pause, reach):
        """As StateTransfer does, in two pieces."""
        commit = request.commit
        buffer, half = self._checkpoints.blank(commit.size), commit.size // 2
        for offset, size in ((0, half), (half, commit.size - half)):
            pause()
            if not (source := reach(int(request.source.address))):
                return Denied("PeerLost", "the generation ended while the state was on its way")
            assert source.newest.name == commit.name, "the source no longer serves that commit"
            theirs = source._checkpoints.descriptors[source._checkpoints.newest[1]]
            os.pwrite(self._checkpoints.descriptors[buffer], os.pread(theirs, size, offset), offset)
        self._checkpoints.install(msgspec.structs.replace(commit, parts=()), buffer)
        return Held()


@dataclass
class Shard:
    """One rank's run of a vector of that length."""

    length: int
    offset: int
    data: np.ndarray

    @classmethod
    def blank(cls, length, rank, size):
        start, end = (length * each // size for each in (rank, rank + 1))
        return cls(length, start, np.full(end - start, np.nan))


class _Arrays(real_arrays.Arrays):
    """The running greenlet must have the `group` of its rank."""

    types = (np.ndarray, Shard)

    def take_apart(self, value, meshes):
        meshes["all"] = True
        return (value.length,), real_arrays.Piece((value.offset,), value.data)

    def make_blank(self, recipe, meshes):
        group = greenlet.getcurrent().group
        shard = Shard.blank(*recipe, group.rank(), group.size())
        return shard, real_arrays.Piece((shard.offset,), shard.data)

    def generators(self):
        return {}  # All ranks would share this process's.

    def may_have_meshes(self):
        return True


arrays = _Arrays()


def plug_in_shards(monkeypatch):
    monkeypatch.setattr(bookmarks, "_MOST_SHARE", 1e9)  # Or the clock would decide what is marked.
    monkeypatch.setattr(real_arrays, "_PLUGINS", {"numpy": __name__})
