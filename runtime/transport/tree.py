"""The daemons' sockets for collectives: one from each node to its parent in a tree."""

import ctypes
import secrets
import sys
from collections.abc import Sequence

import zmq

from shoal.runtime import _core
from shoal.runtime.transport import sockets
from shoal.runtime.transport.mesh import Endpoint

# The tree's root.
HUB = 0


class Tree:
    """Outlasts generations, in each of which a node may have any place.

    From `connect` on, only that generation's relay may use the sockets.
    """

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], keys: sockets.Keys, loopback: bool
    ) -> None:
        self._context = context
        self._keys = keys
        self._server = context.socket(zmq.ROUTER)
        self._client: tuple[Endpoint, zmq.Socket[bytes]] | None = None
        self.port = sockets.listen(self._server, keys[1], loopback)
        # What the last relay has received for a later generation.
        self.early: list[tuple[bytes, bytes]] = []

    def connect(self, node: int, endpoints: Sequence[Endpoint]) -> tuple[object, ...]:
        """Returns what a relay needs of ZeroMQ."""
        parent = None if node == HUB else endpoints[_core.place_in_tree(node, len(endpoints))[0]]
        if self._client and self._client[0] != parent:
            self._client[1].close()
            self._client = None
        if parent and not self._client:
            client = self._context.socket(zmq.DEALER)
            # With a name of its own, it is the same peer to the parent after a reset.
            client.routing_id = secrets.token_hex(8).encode()
            sockets.connect(client, self._keys, parent.public_key, parent.address, parent.tree_port)
            self._client = parent, client
        client_address = self._client[1].underlying if self._client else 0
        return _address_of, self._server.underlying, client_address, self.early

    def close(self) -> None:
        """Waits briefly for what is still to be sent."""
        self._server.close(linger=1000)
        if self._client:
            self._client[1].close(linger=1000)


def _address_of(function: str) -> int | None:
    """In the libzmq that pyzmq's extension has loaded."""
    extension = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__)
    return ctypes.cast(getattr(extension, function), ctypes.c_void_p).value
