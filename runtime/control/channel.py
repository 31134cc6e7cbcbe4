"""The coordinator's link to the daemons."""

import asyncio
import logging
from typing import Any, Generic, TypeVar

import zmq
import zmq.asyncio

from shoal.runtime.control import beacon, sockets
from shoal.runtime.control.messages import Contact, Credentials
from shoal.runtime.control.wire import Decoder, Message, ProtocolError, encode

logger = logging.getLogger(__name__)

M = TypeVar("M")

# A connection to a machine that vanished is replaced after this many milliseconds of silence.
_SILENCE_MS = 3000


class CoordinatorChannel(Generic[M]):
    """Receives messages of the `expected` type or union. Make it inside a running event loop."""

    def __init__(self, expected: Any) -> None:
        self._context = zmq.asyncio.Context()
        self._doorkeeper = sockets.Doorkeeper(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_handover = True
        self._beacon: asyncio.Server | None = None
        self._decoder = Decoder[M](expected)
        self._last_sent: tuple[Message | None, bytes] = None, b""

    async def open(self, loopback: bool) -> Credentials:
        """With new keys, on any port."""
        server_key, server_secret = zmq.curve_keypair()
        client_key, client_secret = zmq.curve_keypair()
        port = self.listen(server_secret, client_key, loopback)
        contact, self._beacon = await beacon.open_beacon(port, server_key, loopback)
        return Credentials(contact, client_key, client_secret)

    def listen(self, secret_key: bytes, client_key: bytes, loopback: bool, port: int = 0) -> int:
        self._doorkeeper.keys.add(client_key)
        return sockets.listen(self._socket, secret_key, loopback, port)

    async def receive(self) -> tuple[int, M]:
        """The next well-formed report, and the node that sent it."""
        while True:
            frames = await self._socket.recv_multipart()
            try:
                sender, frame = frames
                return int(sender), self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("shoal: ignored a control message: %s", error)

    def send(self, node: int, order: Message) -> None:
        if order is not self._last_sent[0]:  # One order often goes to every node.
            self._last_sent = order, encode(order)
        self._socket.send_multipart([b"%d" % node, self._last_sent[1]])

    def close(self, linger_ms: int = 0) -> None:
        if self._beacon:
            self._beacon.close()
        self._doorkeeper.stop()
        self._context.destroy(linger_ms)


class DaemonChannel(Generic[M]):
    def __init__(self, expected: Any) -> None:
        self._socket = zmq.asyncio.Context().socket(zmq.DEALER)
        self._decoder = Decoder[M](expected)

    async def connect(self, node: int, credentials: Credentials) -> None:
        coordinator = credentials.coordinator
        if coordinator.beacon_port:
            address = await _find(coordinator)
        else:  # The user named it, and it may come back on another machine.
            address = coordinator.addresses[0]
            self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = 500, _SILENCE_MS
            self._socket.connect_timeout = _SILENCE_MS
        self._socket.routing_id = b"%d" % node
        keys = (credentials.public_key, credentials.secret_key)
        sockets.connect(self._socket, keys, coordinator.public_key, address, coordinator.port)

    async def receive(self) -> M:
        return self._decoder.decode(await self._socket.recv())

    def send(self, report: Message) -> None:
        self._socket.send(encode(report))

    def close(self, linger_ms: int = 0) -> None:
        self._socket.context.destroy(linger_ms)


async def _find(coordinator: Contact) -> str:
    if reached := await beacon.probe(coordinator):
        return reached[0]
    raise OSError(
        f"cannot reach the launcher at {' or '.join(coordinator.addresses)}; run it on a "
        "machine that the hosts can connect to"
    )
