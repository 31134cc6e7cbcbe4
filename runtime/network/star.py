"""The daemons' sockets: one from each node to the hub."""

import logging
from collections.abc import Iterator

import zmq

from shoal.runtime.control import sockets
from shoal.runtime.control.messages import Contact
from shoal.runtime.control.wire import Decoder, ProtocolError, encode
from shoal.runtime.network.messages import Envelope, Letter

logger = logging.getLogger(__name__)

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
        self._decoder = Decoder[Envelope](Envelope)
        self._early: list[tuple[bytes, Envelope]] = []
        self._node = HUB
        self._routes: dict[int, bytes] = {}
        self.socket = self._server = context.socket(zmq.ROUTER)
        self._client: tuple[tuple[str, int], zmq.Socket[bytes]] | None = None
        self.port = sockets.listen(self._server, keys[1], loopback)

    def connect(self, node: int, hub: Contact, address: str) -> None:
        self._node, self.socket = node, self._server
        if self._client and (node == HUB or self._client[0] != (address, hub.port)):
            self._client[1].close()
            self._client = None
        if node != HUB:
            if self._client is None:
                self._client = (address, hub.port), self._context.socket(zmq.DEALER)
                sockets.connect(self._client[1], self._keys, hub.public_key, address, hub.port)
            self.socket = self._client[1]

    def send(self, nodes: list[int], generation: int, letter: Letter) -> None:
        """The hub must have heard from those nodes in this generation."""
        frame = encode(Envelope(generation, self._node, letter))
        for node in nodes:
            if self._node == HUB:
                self.socket.send(self._routes[node], zmq.SNDMORE)
            self.socket.send(frame)

    def receive(self, generation: int) -> Iterator[tuple[int, Letter]]:
        """What has arrived. Letters of an older generation are dropped, and of a newer one kept."""
        early, self._early = self._early, []
        for route, envelope in [*early, *self._arrivals()]:
            if envelope.generation == generation:
                self._routes[envelope.sender] = route
                yield envelope.sender, envelope.letter
            elif envelope.generation > generation:
                self._early.append((route, envelope))

    def close(self) -> None:
        """Waits briefly for what is still to be sent."""
        self._server.close(linger=1000)
        if self._client:
            self._client[1].close(linger=1000)

    def _arrivals(self) -> Iterator[tuple[bytes, Envelope]]:
        while self.socket.poll(0):
            frames = self.socket.recv_multipart()
            try:
                route, frame = frames if self._node == HUB else (b"", *frames)
                yield route, self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("shoal: ignored a message from another daemon: %s", error)
