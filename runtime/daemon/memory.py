"""The memory that outlasts a node's workers: commits, windows and tables."""

from collections.abc import Callable

from shoal.runtime.base.errors import MismatchError
from shoal.runtime.base.settings import Settings
from shoal.runtime.daemon.clients import Client
from shoal.runtime.daemon.commits import CommitService
from shoal.runtime.protocol.commits import Denied
from shoal.runtime.protocol.control import Refusal
from shoal.runtime.protocol.requests import Allocate, Allocated
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.protocol.tables import ListTables, OpenTable
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.shard_store import ShardStore


class Memory:
    def __init__(
        self, settings: Settings, warn: Callable[[Notice], None], on_cut_off: Callable[[str], None]
    ) -> None:
        self.arena = SharedArena()
        self.shard_store = ShardStore(self.arena)
        self.commits = CommitService(settings, warn, on_cut_off, self.shard_store)

    def sweep(self) -> None:
        """Call this between generations. It does not hold up the heartbeats."""
        self.arena.sweep()
        checkpoints = self.commits.store.checkpoints
        commits = [held[0] for held in (checkpoints.newest, checkpoints.previous) if held]
        if not self.shard_store.settling.locked():
            shards = {shard for commit in commits for shard in commit.shards}
            self.shard_store.keep_only(shards, in_background=True)

    def answer(self, client: Client, request: Allocate | OpenTable | ListTables) -> None:
        try:
            match request:
                case Allocate(size, outlasts_generation):
                    offset = self.arena.allocate(size, client.pid if outlasts_generation else None)
                    client.send(Allocated(offset), [self.arena.descriptor])
                case OpenTable(shard, spec):
                    client.send(
                        self.shard_store.open(shard, spec).allocations, [self.arena.descriptor]
                    )
                case ListTables():
                    client.send(self.shard_store.listing())
        except MismatchError as error:
            client.send(Denied("MismatchError", str(error)))
        except OSError as error:
            client.send(Refusal(-1, str(error)))
