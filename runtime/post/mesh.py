"""The sockets by which any daemon reaches any other."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import zmq

from shoal.runtime.control import sockets
from shoal.runtime.control.wire import Decoder, ProtocolError, encode
from shoal.runtime.post.messages import Consignment

logger = logging.getLogger(__name__)

# For the last receipts.
_LINGER_MS = 100
# Lets the thread send between its reads.
_READS_AT_ONCE = 32


class Endpoint(NamedTuple):
    address: str
    port: int
    public_key: bytes


class Mesh:
    """Outlasts generations. After `begin`, only the current forwarder's thread may use it.

    It connects to a node when it first has something for it.
    """

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], keys: sockets.Keys, loopback: bool
    ) -> None:
        self._context = context
        self._keys = keys
        self._decoder = Decoder[Consignment](Consignment)
        self._early: list[Consignment] = []
        self._endpoints: Sequence[Endpoint] = ()
        self._clients: dict[int, zmq.Socket[bytes]] = {}
        self.server = context.socket(zmq.PULL)
        self.port = sockets.listen(self.server, keys[1], loopback)

    def begin(self, endpoints: Sequence[Endpoint]) -> None:
        """Drops what the last generation has left unsent."""
        self._close_clients(0)
        self._endpoints = endpoints

    def send(self, node: int, consignment: Consignment) -> None:
        if node not in self._clients:
            address, port, public_key = self._endpoints[node]
            self._clients[node] = self._context.socket(zmq.PUSH)
            sockets.connect(self._clients[node], self._keys, public_key, address, port)
        self._clients[node].send(encode(consignment))

    def receive(self, generation: int) -> Iterator[Consignment]:
        """Some of what has arrived. An older generation's is dropped, and a newer one's kept."""
        early, self._early = self._early, []
        for consignment in [*early, *self._arrivals()]:
            if consignment.generation == generation:
                yield consignment
            elif consignment.generation > generation:
                self._early.append(consignment)

    def close(self) -> None:
        self.server.close()
        self._close_clients(_LINGER_MS)

    def _close_clients(self, linger_ms: int) -> None:
        while self._clients:
            self._clients.popitem()[1].close(linger_ms)

    def _arrivals(self) -> Iterator[Consignment]:
        for _ in range(_READS_AT_ONCE):
            try:
                yield self._decoder.decode(self.server.recv(zmq.NOBLOCK))
            except zmq.Again:
                return
            except ProtocolError as error:
                logger.warning("shoal: ignored a message from another daemon: %s", error)
