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
from shoal.runtime.storage.arena import Commons
from shoal.runtime.storage.shard_store import Shelf


class Memory:
    def __init__(
        self, settings: Settings, warn: Callable[[Notice], None], on_cut_off: Callable[[str], None]
    ) -> None:
        self.commons = Commons()
        self.shelf = Shelf(self.commons)
        self.commits = CommitService(settings, warn, on_cut_off, self.shelf)

    def sweep(self) -> None:
        """Call this between generations. It does not hold up the heartbeats."""
        self.commons.sweep()
        vault = self.commits.store.vault
        commits = [held[0] for held in (vault.newest, vault.previous) if held]
        if not self.shelf.settling.locked():
            shards = {shard for commit in commits for shard in commit.shards}
            self.shelf.keep_only(shards, in_background=True)

    def answer(self, client: Client, question: Allocate | OpenTable | ListTables) -> None:
        try:
            match question:
                case Allocate(size, outlasts_generation):
                    offset = self.commons.allocate(
                        size, client.pid if outlasts_generation else None
                    )
                    client.send(Allocated(offset), [self.commons.descriptor])
                case OpenTable(shard, spec):
                    client.send(self.shelf.open(shard, spec).plots, [self.commons.descriptor])
                case ListTables():
                    client.send(self.shelf.listing())
        except MismatchError as error:
            client.send(Denied("MismatchError", str(error)))
        except OSError as error:
            client.send(Refusal(-1, str(error)))
