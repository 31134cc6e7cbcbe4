"""A worker's connection to its daemon."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import Self

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.protocol import requests, stdio
from shoal.runtime.protocol.requests import Reply
from shoal.runtime.protocol.wire import Decoder, encode

_CREDENTIALS = struct.Struct("3i")


class DaemonLink:
    def __init__(self, address: str, rank: int) -> None:
        self.address = address
        self.rank = rank
        self._decoder = Decoder[Reply](Reply)
        self._unasked: list[Reply] = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.settimeout(None)  # Whatever default the script has set.
        try:
            self._socket.connect("\0" + address)
        except OSError as error:
            self._socket.close()
            raise PeerLost(
                f"cannot reach the daemon in {requests.DAEMON_VARIABLE} ({error.strerror}); "
                "if its job has ended, unset the variable"
            ) from None

    @classmethod
    def from_environment(cls) -> Self | None:
        """None in a process that `launch` did not start."""
        address = os.environ.get(requests.DAEMON_VARIABLE)
        return cls(address, int(os.environ[requests.RANK_VARIABLE])) if address else None

    def ask(self, request: requests.WorkerRequest) -> tuple[Reply, list[int]]:
        """Waits for the reply. The caller owns the descriptors that come with it."""
        descriptors = []
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(encode(request))
            while True:
                data, received, _, _ = socket.recv_fds(self._socket, 1 << 16, 3)
                descriptors += received
                if not data:
                    break
                if replies := self._decoder.feed(data):
                    self._unasked = replies[1:]
                    return replies[0], descriptors
        raise PeerLost("this node's daemon has died, or belongs to another user")

    def tell(self, message: requests.WorkerRequest) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(encode(message))

    def request(self, request: stdio.Request) -> bytes:
        """Asks the launcher."""
        reply, _ = self.ask(request)
        assert isinstance(reply, stdio.Answer)
        return reply.data

    def listen(self) -> Iterator[Reply]:
        """What the daemon sends unasked, until it dies or `hang_up` is called."""
        yield from self._unasked
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 10):
                yield from self._decoder.feed(data)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes this process's descriptor only, so a forked child may call it."""
        self._socket.close()


def peer_credentials(connection: socket.socket) -> tuple[int, ...]:
    """The peer's process, user and group."""
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(peer)


def is_own_user(connection: socket.socket) -> bool:
    return peer_credentials(connection)[1] == os.geteuid()
