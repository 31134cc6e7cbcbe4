"""The daemons' sockets: one from each node to the hub."""

import secrets
import time
from collections.abc import Callable, Iterator

import zmq

from shoal.runtime.protocol.collectives import HubMessage
from shoal.runtime.protocol.control import Contact
from shoal.runtime.transport import sockets
from shoal.runtime.transport.delivery import Delivery

HUB = 0


class Star:
    """Outlasts generations, in each of which any node may be the hub.

    After `connect`, only the current bridge's thread may use it.
    """

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], keys: sockets.Keys, loopback: bool
    ) -> None:
        self._context = context
        self._keys = keys
        self.delivery = Delivery[HubMessage](HubMessage, self._transmit)
        self.socket = self._server = context.socket(zmq.ROUTER)
        self._client: tuple[tuple[str, int], zmq.Socket[bytes]] | None = None
        self.port = sockets.listen(self._server, keys[1], loopback)

    def connect(
        self,
        generation: int,
        node: int,
        hub: tuple[Contact, str],
        on_silence: Callable[[int, float], None],
    ) -> None:
        contact, address = hub
        self.delivery.begin(generation, node, on_silence)
        self.socket = self._server
        if self._client and (node == HUB or self._client[0] != (address, contact.port)):
            self._client[1].close()
            self._client = None
        if node != HUB:
            if self._client is None:
                client = self._context.socket(zmq.DEALER)
                # With a name of its own, it is the same peer to the hub after a reset.
                client.routing_id = secrets.token_hex(8).encode()
                sockets.connect(client, self._keys, contact.public_key, address, contact.port)
                self._client = (address, contact.port), client
            self.socket = self._client[1]

    def send(self, nodes: list[int], message: HubMessage) -> None:
        """The hub must have heard from those nodes in this generation."""
        self.delivery.send(nodes, message, time.monotonic())

    def receive(self) -> Iterator[tuple[int, HubMessage]]:
        return self.delivery.receive(self._arrivals(), time.monotonic())

    def close(self) -> None:
        """Waits briefly for what is still to be sent."""
        self._server.close(linger=1000)
        if self._client:
            self._client[1].close(linger=1000)

    def _transmit(self, _: int, route: bytes, frame: bytes) -> None:
        if self.socket is self._server:
            self.socket.send(route, zmq.SNDMORE)
        self.socket.send(frame)

    def _arrivals(self) -> Iterator[tuple[bytes, bytes]]:
        while self.socket.poll(0):
            frames = self.socket.recv_multipart()
            yield frames[0] if self.socket is self._server else b"", frames[-1]
