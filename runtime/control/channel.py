"""The coordinator's link to the daemons."""

import asyncio
import logging

import zmq
import zmq.asyncio

from shoal.runtime.control import beacon, sockets
from shoal.runtime.control.messages import Credentials, Order, Report
from shoal.runtime.control.wire import Decoder, ProtocolError, encode

logger = logging.getLogger(__name__)


class CoordinatorChannel:
    """Make it inside a running event loop."""

    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        self._doorkeeper = sockets.Doorkeeper(self._context)
        self._socket = self._context.socket(zmq.ROUTER)
        self._beacon: asyncio.Server | None = None
        self._decoder = Decoder[Report](Report)

    async def open(self, loopback: bool) -> Credentials:
        server_key, server_secret = zmq.curve_keypair()
        client_key, client_secret = zmq.curve_keypair()
        self._doorkeeper.keys.add(client_key)
        port = sockets.listen(self._socket, server_secret, loopback)
        contact, self._beacon = await beacon.open_beacon(port, server_key, loopback)
        return Credentials(contact, client_key, client_secret)

    async def receive(self) -> tuple[int, Report]:
        """The next well-formed report, and the node that sent it."""
        while True:
            frames = await self._socket.recv_multipart()
            try:
                sender, frame = frames
                return int(sender), self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("shoal: ignored a control message: %s", error)

    def send(self, node: int, order: Order) -> None:
        self._socket.send_multipart([b"%d" % node, encode(order)])

    def close(self) -> None:
        if self._beacon:
            self._beacon.close()
        self._doorkeeper.stop()
        self._context.destroy()


class DaemonChannel:
    def __init__(self) -> None:
        self._socket = zmq.asyncio.Context().socket(zmq.DEALER)
        self._decoder = Decoder[Order](Order)

    async def connect(self, node: int, credentials: Credentials) -> None:
        coordinator = credentials.coordinator
        reached = await beacon.probe(coordinator)
        if not reached:
            raise OSError(
                f"cannot reach the launcher at {' or '.join(coordinator.addresses)}; run it on a "
                "machine that the hosts can connect to"
            )
        keys = (credentials.public_key, credentials.secret_key)
        sockets.connect(self._socket, node, keys, coordinator, reached[0])

    async def receive(self) -> Order:
        return self._decoder.decode(await self._socket.recv())

    def send(self, report: Report) -> None:
        self._socket.send(encode(report))
