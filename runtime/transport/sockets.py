"""ZeroMQ sockets that are encrypted, and admit only the job's keys."""

from typing import Any

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from shoal.runtime.protocol.wire import MAX_MESSAGE_BYTES
from shoal.runtime.transport.beacon import LOOPBACK

# Public and secret.
Keys = tuple[bytes, bytes]

# TCP doubles its pauses, so after minutes without a network it would wait minutes more. Instead, a
# connection that gets no answer for this many seconds is replaced.
_SILENCE = 3
# Firewalls and NAT gateways drop connections that are idle for long.
KEEPALIVE_SECONDS = 5


class Doorkeeper:
    """Admits `keys` to the context's servers. It works on the event loop in which it is made."""

    def __init__(self, context: zmq.Context[Any]) -> None:
        self.keys: set[bytes] = set()
        self._authenticator = AsyncioAuthenticator(zmq.asyncio.Context.shadow(context))
        self._authenticator.configure_curve_callback("*", self)
        self._authenticator.start()

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self.keys

    def stop(self) -> None:
        self._authenticator.stop()


def listen(socket: zmq.Socket[Any], secret_key: bytes, loopback: bool, port: int = 0) -> int:
    """Returns the port, which is chosen if it is 0."""
    _configure(socket, ipv6=not loopback)
    socket.curve_secretkey = secret_key
    socket.curve_server = True
    if socket.type == zmq.ROUTER:
        socket.router_handover = True  # A client may be back before its old connection has ended.
    socket.bind(f"tcp://{LOOPBACK if loopback else '*'}:{port or '*'}")
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def connect(
    socket: zmq.Socket[Any], keys: Keys, server_key: bytes, host: str, port: int, ipv6: bool = False
) -> None:
    """`ipv6` says which of a name's addresses to use."""
    _configure(socket, ipv6 or ":" in host)
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 500
    # One lost packet costs a second, and the pause after the next would be two.
    socket.connect_timeout = 1900
    socket.curve_serverkey = server_key
    socket.curve_publickey, socket.curve_secretkey = keys
    socket.connect(f"tcp://{f'[{host}]' if ':' in host else host}:{port}")


def _configure(socket: zmq.Socket[Any], ipv6: bool) -> None:
    socket.ipv6 = ipv6
    socket.maxmsgsize = MAX_MESSAGE_BYTES + 64
    socket.linger = 0
    socket.tcp_maxrt = 1000 * _SILENCE
    socket.tcp_keepalive, socket.tcp_keepalive_intvl = 1, 1
    socket.tcp_keepalive_idle = KEEPALIVE_SECONDS
    # Dropping a message would hang the job. The limit on requests in flight bounds their number.
    socket.sndhwm = 0
