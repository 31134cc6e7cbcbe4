"""The sockets by which any daemon reaches any other."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import zmq

from shoal.runtime.protocol.p2p import Batch
from shoal.runtime.transport import sockets
from shoal.runtime.transport.delivery import Delivery

# For the last receipts.
_LINGER_MS = 100
# Lets the thread send between its reads.
_READS_AT_ONCE = 32


class Endpoint(NamedTuple):
    address: str
    port: int
    tree_port: int
    public_key: bytes
    host: str


class Mesh:
    """Outlasts generations. After `begin`, only the current forwarder's thread may use it.

    It connects to a node when it first has something for it.
    """

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], keys: sockets.Keys, loopback: bool
    ) -> None:
        self._context = context
        self._keys = keys
        self.delivery = Delivery[Batch](Batch, self._transmit)
        self._endpoints: Sequence[Endpoint] = ()
        self._clients: dict[int, zmq.Socket[bytes]] = {}
        self.server = context.socket(zmq.PULL)
        self.port = sockets.listen(self.server, keys[1], loopback)

    def begin(
        self,
        generation: int,
        node: int,
        endpoints: Sequence[Endpoint],
        on_silence: Callable[[int, float], None],
    ) -> None:
        """Drops what the last generation has left unsent."""
        self._close_clients(0)
        self._endpoints = endpoints
        self.delivery.begin(generation, node, on_silence)

    def send(self, node: int, batch: Batch) -> None:
        self.delivery.send([node], batch, time.monotonic())

    def receive(self) -> Iterator[tuple[int, Batch]]:
        """Some of what has arrived, with the senders."""
        return self.delivery.receive(self._arrivals(), time.monotonic())

    def close(self) -> None:
        self.server.close()
        self._close_clients(_LINGER_MS)

    def _close_clients(self, linger_ms: int) -> None:
        while self._clients:
            self._clients.popitem()[1].close(linger_ms)

    def _transmit(self, node: int, _: bytes, frame: bytes) -> None:
        if node not in self._clients:
            address, port, _tree_port, public_key, _host = self._endpoints[node]
            self._clients[node] = self._context.socket(zmq.PUSH)
            sockets.connect(self._clients[node], self._keys, public_key, address, port)
        self._clients[node].send(frame)

    def _arrivals(self) -> Iterator[tuple[bytes, bytes]]:
        for _ in range(_READS_AT_ONCE):
            try:
                yield b"", self.server.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
