"""The coordinator's link to the daemons."""

import asyncio
import contextlib
import logging
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import zmq
import zmq.asyncio

from shoal.runtime.protocol.control import Contact, Credentials
from shoal.runtime.protocol.wire import Decoder, Message, ProtocolError, encode
from shoal.runtime.transport import beacon, sockets
from shoal.runtime.transport.delivery import Delivery

logger = logging.getLogger(__name__)

M = TypeVar("M")
OnSilence = Callable[[int, float], None]

# A connection to a coordinator that has frozen is replaced after this many milliseconds.
_SILENCE_MS = 3000
_RESOLVE_PAUSE = 0.5


class _Guarantee(Generic[M]):
    """Runs a Delivery on the event loop."""

    def __init__(
        self, expected: Any, link: zmq.asyncio.Socket, node: int, on_silence: OnSilence
    ) -> None:
        self._socket = link
        self._loop = asyncio.get_running_loop()
        self._delivery = Delivery[M](expected, self._transmit)
        self._delivery.begin(0, node, on_silence)
        self._received: deque[tuple[int, M]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def send(self, node: int, message: Message) -> None:
        self._delivery.send([node], message, self._loop.time())
        self._probe()

    async def receive(self) -> tuple[int, M]:
        while not self._received:
            *route, frame = await self._socket.recv_multipart()
            self._received += self._delivery.receive([(b"".join(route), frame)], self._loop.time())
            self._probe()
        return self._received.popleft()

    def _probe(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._delivery.probe(self._loop.time())
        if (deadline := self._delivery.deadline) is not None:
            self._timer = self._loop.call_at(deadline, self._probe)

    def _transmit(self, node: int, _: bytes, frame: bytes) -> None:
        if not self._socket.closed:
            is_server = self._socket.type == zmq.ROUTER
            self._socket.send_multipart([b"%d" % node, frame] if is_server else [frame])


class CoordinatorChannel(Generic[M]):
    """Receives messages of the `expected` type or union. Make it inside a running event loop.

    A reset may lose some, which an elastic job's next heartbeat makes up for. With `on_silence` at
    both ends, none is lost, and that hears of a node that does not answer.
    """

    def __init__(self, expected: Any, on_silence: OnSilence | None = None) -> None:
        self._context = zmq.asyncio.Context()
        self._doorkeeper = sockets.Doorkeeper(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        self._guarantee = on_silence and _Guarantee[M](expected, self._socket, 0, on_silence)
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
            try:
                if self._guarantee:
                    return await self._guarantee.receive()
                sender, frame = await self._socket.recv_multipart()
                return int(sender), self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("shoal: ignored a control message: %s", error)

    def send(self, node: int, order: Message) -> None:
        if self._guarantee:
            self._guarantee.send(node, order)
            return
        if order is not self._last_sent[0]:  # One order often goes to every node.
            self._last_sent = order, encode(order)
        self._socket.send_multipart([b"%d" % node, self._last_sent[1]])

    def close(self, linger_ms: int = 0) -> None:
        if self._beacon:
            self._beacon.close()
        self._doorkeeper.stop()
        self._context.destroy(linger_ms)


class DaemonChannel(Generic[M]):
    def __init__(self, expected: Any, node: int, on_silence: OnSilence | None = None) -> None:
        self._socket = zmq.asyncio.Context().socket(zmq.DEALER)
        self._socket.routing_id = b"%d" % node
        self._guarantee = on_silence and _Guarantee[M](expected, self._socket, node, on_silence)
        self._decoder = Decoder[M](expected)

    async def connect(self, credentials: Credentials) -> None:
        """Waits for as long as the coordinator's name does not resolve."""
        coordinator, ipv6 = credentials.coordinator, False
        if coordinator.beacon_port:
            address = await _find(coordinator)
        else:  # The user named it, and it may come back on another machine.
            address = coordinator.addresses[0]
            ipv6 = socket.AF_INET not in await _families(address)
            self._socket.heartbeat_ivl, self._socket.heartbeat_timeout = 500, _SILENCE_MS
        keys = (credentials.public_key, credentials.secret_key)
        sockets.connect(self._socket, keys, coordinator.public_key, address, coordinator.port, ipv6)

    async def receive(self) -> M:
        if self._guarantee:
            return (await self._guarantee.receive())[1]
        return self._decoder.decode(await self._socket.recv())

    def send(self, report: Message) -> None:
        if self._guarantee:
            self._guarantee.send(0, report)
        else:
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


async def _families(name: str) -> set[socket.AddressFamily]:
    """ZeroMQ looks for addresses of one family only."""
    while True:
        with contextlib.suppress(OSError):  # A scheduler may not have published it yet.
            return {each[0] for each in await asyncio.get_running_loop().getaddrinfo(name, None)}
        await asyncio.sleep(_RESOLVE_PAUSE)
