"""A daemon's standing among the other nodes, which lasts from one generation to the next."""

import asyncio
import importlib
import threading
from typing import TYPE_CHECKING

from shoal.runtime.control import beacon
from shoal.runtime.control.messages import Bootstrap, Contact
from shoal.runtime.network.star import HUB, Star

if TYPE_CHECKING:
    from shoal.runtime.engines.engine import Engine

_PROBES_AT_ONCE = 64


class Peers:
    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self.star = Star(bootstrap.node, bootstrap.loopback)
        self._contacts: list[Contact] = []

    async def open(self) -> Contact:
        contact, self._beacon = await beacon.open_beacon(
            self.star.port,
            self.star.public_key,
            self._bootstrap.loopback,
            self._bootstrap.settings.interfaces,
        )
        return contact

    async def probe(self, contacts: list[Contact]) -> list[list[str]]:
        self._contacts = contacts
        self.star.admit(contacts)
        turns = asyncio.Semaphore(_PROBES_AT_ONCE)

        async def reach(node: int) -> list[str]:
            async with turns:
                return [] if node == self._bootstrap.node else await beacon.probe(contacts[node])

        return await asyncio.gather(*map(reach, range(len(contacts))))

    def connect(self, addresses: list[str]) -> None:
        self.star.connect(self._contacts[HUB], addresses[HUB])
        if self._bootstrap.settings.engine in (None, "gloo"):
            # It takes seconds, as the workers' own imports do, so it starts with theirs.
            engine = "shoal.runtime.engines.gloo"
            threading.Thread(target=importlib.import_module, args=[engine], daemon=True).start()

    def neighbours(self) -> list[int]:
        """The nodes on this machine, this one included."""
        machine = self._contacts[self._bootstrap.node].machine
        return [node for node, contact in enumerate(self._contacts) if contact.machine == machine]

    def open_engine(self, workers_address: str, address: str) -> "Engine":
        from shoal.runtime.engines.gloo import GlooEngine
        from shoal.runtime.engines.store import BoardStore

        store = BoardStore(workers_address, "daemons/")
        return GlooEngine(store, self._bootstrap.node, self._bootstrap.nodes, address)
