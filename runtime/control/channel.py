"""The coordinator's link to the daemons: ZeroMQ, encrypted and authenticated with per-job keys."""

import hmac
import logging

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from shoal.runtime.control.messages import Credentials, Order, Report
from shoal.runtime.control.wire import MAX_MESSAGE_BYTES, Decoder, ProtocolError, encode

logger = logging.getLogger(__name__)


def _open(context: zmq.asyncio.Context, kind: int) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.linger = 0
    # Control messages are few, and dropping one would hang the job.
    socket.sndhwm = 0
    return socket


class _AllowList:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._key)


class CoordinatorChannel:
    """Listens on loopback. Make it inside a running event loop."""

    def __init__(self) -> None:
        server_key, server_secret = zmq.curve_keypair()
        client_key, client_secret = zmq.curve_keypair()
        self._context = zmq.asyncio.Context()
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.configure_curve_callback("*", _AllowList(client_key))
        self._authenticator.start()
        self._socket = _open(self._context, zmq.ROUTER)
        self._socket.curve_secretkey = server_secret
        self._socket.curve_server = True
        port = self._socket.bind_to_random_port("tcp://127.0.0.1")
        self._decoder = Decoder[Report](Report)
        self.credentials = Credentials(
            f"tcp://127.0.0.1:{port}", server_key, client_key, client_secret
        )

    async def receive(self) -> tuple[int, Report]:
        """The next well-formed report, and the node that sent it."""
        while True:
            frames = await self._socket.recv_multipart()
            try:
                sender, frame = frames
                return int(sender), self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("ignored a control message: %s", error)

    def send(self, node: int, order: Order) -> None:
        self._socket.send_multipart([b"%d" % node, encode(order)])

    def close(self) -> None:
        self._authenticator.stop()
        self._context.destroy()


class DaemonChannel:
    def __init__(self, node: int, credentials: Credentials) -> None:
        self._context = zmq.asyncio.Context()
        self._socket = _open(self._context, zmq.DEALER)
        self._socket.routing_id = b"%d" % node
        self._socket.curve_serverkey = credentials.server_key
        self._socket.curve_publickey = credentials.public_key
        self._socket.curve_secretkey = credentials.secret_key
        self._socket.connect(credentials.endpoint)
        self._decoder = Decoder[Order](Order)

    async def receive(self) -> Order:
        return self._decoder.decode(await self._socket.recv())

    def send(self, report: Report) -> None:
        self._socket.send(encode(report))

    def close(self) -> None:
        self._context.destroy()
