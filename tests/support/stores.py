"""A node's store of commits, driven as its workers would, with plain bytes for a state."""

import os
import secrets

from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.commits import Commit, Held, Load, Newest, Part, Reserve, Written
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.store import CommitStore


class Node:
    def __init__(self, location, job=None, in_charge=True, **settings):
        self.notes = []
        self.job = job or secrets.token_hex(4)
        settings = Settings(state_dir=str(location), job_id=self.job, **settings)
        self.store = CommitStore(settings, self.notes.append, ShardStore(SharedArena()))
        self.store.take_charge(in_charge)

    @property
    def said(self):
        return "\n".join(self.notes)

    def ask(self, request):
        if not isinstance(reply := self.store.answer(request), Held):
            raise RuntimeError(reply.reason)
        return reply

    def load(self, node=0, nodes=1):
        """The bytes of the snapshot, if there is one."""
        self.ask(Load(node, nodes))
        held = self.ask(Newest())
        if not held.commit:
            return None
        return os.pread(self.store.checkpoints.descriptors[held.buffer], held.commit.size, 0)

    def commit(self, step, data=b"state", generation=1, owner=None, objects=0, **fields):
        """The last `objects` bytes are not tensors. With an `owner`, all are its part too."""
        size = len(data)
        parts = () if owner is None else (Part(owner, 0, size),)
        commit = Commit(
            generation, step, size - objects, 0, objects, parts=parts, step=step, **fields
        )
        held = self.ask(Reserve(commit.name, size, 0, 1))
        os.pwrite(self.store.checkpoints.descriptors[held.buffer], data, 0)
        self.ask(Written(commit.name, commit))


class Nodes:
    """Makes nodes, and quietens their threads afterwards."""

    def __init__(self):
        self._made = []

    def __call__(self, *arguments, **options):
        self._made.append(Node(*arguments, **options))
        return self._made[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self._made:
            node.store.take_charge(False)
            node.store.checkpoints.revert(None)
