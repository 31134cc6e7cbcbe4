"""A daemon's standing among the other nodes, which lasts from one generation to the next."""

import asyncio
import gc
import importlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec
import zmq

from shoal.runtime.base.failures import DaemonFailure
from shoal.runtime.base.threads import start_thread
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.engines.torch_libraries import load_torch_libraries
from shoal.runtime.protocol.control import Bootstrap, Contact
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.state_transfer import StateTransfer
from shoal.runtime.transport import beacon, sockets
from shoal.runtime.transport.mesh import Endpoint, Mesh
from shoal.runtime.transport.tree import Tree

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine

_PROBES_AT_ONCE = 64


class Peers:
    def __init__(self, bootstrap: Bootstrap, checkpoints: InMemoryCheckpoints) -> None:
        self._bootstrap = bootstrap
        # With the job's own keys, a node that comes later needs no introduction.
        job = bootstrap.credentials
        self._keys = (job.public_key, job.secret_key) if job else zmq.curve_keypair()
        self._context = zmq.Context()
        self._doorkeeper = sockets.Doorkeeper(self._context)
        self._doorkeeper.keys.add(self._keys[0])
        self.tree = Tree(self._context, self._keys, bootstrap.loopback)
        self.mesh = Mesh(self._context, self._keys, bootstrap.loopback)
        self.state_transfer = StateTransfer(
            self._context, self._keys, bootstrap.loopback, checkpoints
        )
        self.contacts: list[Contact] = []
        # Where each node of the next generation listens.
        self.endpoints: list[Endpoint] = []
        self._loading: threading.Thread | None = None
        self.has_engine = False

    async def open(self) -> Contact:
        bootstrap = self._bootstrap
        contact, self._beacon = await beacon.open_beacon(
            self.tree.port, self._keys[0], bootstrap.loopback, bootstrap.settings.interfaces
        )
        return msgspec.structs.replace(contact, p2p_port=self.mesh.port, host=bootstrap.host)

    async def probe(self, contacts: list[Contact]) -> list[list[str]]:
        self.contacts = contacts
        self._doorkeeper.keys.update(contact.public_key for contact in contacts)
        turns = asyncio.Semaphore(_PROBES_AT_ONCE)

        async def reach(node: int) -> list[str]:
            async with turns:
                return [] if node == self._bootstrap.node else await beacon.probe(contacts[node])

        return await asyncio.gather(*map(reach, range(len(contacts))))

    def load_engine(self, then: Callable[[], object] = lambda: None) -> None:
        """It takes seconds, as the workers' own imports do, so it starts with theirs."""

        def load() -> None:
            if self._bootstrap.settings.engine in (None, "gloo"):
                _import_gloo()
            self.has_engine = True
            then()

        if self._loading is None:
            self._loading = start_thread(load)

    def new_engine(
        self, store_at: tuple[str, int], node: int, address: str
    ) -> tuple[Callable[[], "GlooEngine"], GlooSockets]:
        """What opens a generation's engine, and that engine's sockets."""
        settings, nodes = self._bootstrap.settings, len(self.endpoints)
        connections = GlooSockets(None if self._bootstrap.capacity is None else settings)

        def open_engine() -> "GlooEngine":
            from shoal.runtime.engines.gloo import GlooEngine
            from shoal.runtime.engines.store import DaemonStore

            store = DaemonStore(*store_at, "daemons/")
            return GlooEngine(store, node, nodes, address, connections)

        return open_engine, connections

    def neighbours(self) -> list[int]:
        """The nodes on this machine, this one included."""
        machine = self.contacts[self._bootstrap.node].machine
        return [node for node, contact in enumerate(self.contacts) if contact.machine == machine]

    def close(self) -> None:
        """Waits briefly for what is still to be sent."""
        self._doorkeeper.stop()
        self.state_transfer.close()
        self.tree.close()
        self.mesh.close()
        self._context.term()


def _import_gloo() -> None:
    # torch's objects last for good, and each pass over them would pause the daemon's threads.
    gc.disable()
    try:
        load_torch_libraries()
        importlib.import_module("shoal.runtime.engines.gloo")
    except Exception as error:
        raise DaemonFailure(
            f"{sys.executable} cannot import torch, which moves tensors between nodes: {error!r}"
        ) from None
    finally:
        gc.freeze()
        gc.enable()
