"""The Unix socket on which a node's workers reach their daemon."""

import asyncio
import contextlib
import secrets
import select
import socket
from collections.abc import Callable, Sequence

from shoal.runtime.protocol.control import Refusal
from shoal.runtime.protocol.requests import Reply, WorkerRequest
from shoal.runtime.protocol.wire import Decoder, ProtocolError, encode
from shoal.runtime.transport.link import is_own_user, peer_credentials

_SEND_TIMEOUT = 1.0

OnMessage = Callable[["Client", WorkerRequest], None]


class Client:
    """One connection. `on_close` runs when its process closes it or dies."""

    def __init__(self, connection: socket.socket, on_message: OnMessage) -> None:
        connection.settimeout(_SEND_TIMEOUT)
        self.on_close: Callable[[], None] = lambda: None
        self.closed = False
        self.pid = peer_credentials(connection)[0]
        self.dump_file: int | None = None
        self._connection = connection
        self._on_message = on_message
        self._decoder = Decoder[WorkerRequest](WorkerRequest)
        asyncio.get_running_loop().add_reader(connection, self._read)

    def is_connected(self) -> bool:
        """Asks the kernel, since the event loop may not have come to a recent close yet."""
        if self.closed:
            return False
        poller = select.poll()
        poller.register(self._connection, select.POLLRDHUP)
        return not poller.poll(0)

    def send(self, message: Reply, descriptors: Sequence[int] = ()) -> None:
        data = encode(message)
        try:
            sent = socket.send_fds(self._connection, [data], descriptors)
            self._connection.sendall(data[sent:])
        except OSError:
            # A worker that lives must not wait for what is lost. `_read` sees to the rest.
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            data = self._connection.recv(1 << 16)
            messages = self._decoder.feed(data)
        except ProtocolError as error:
            self.send(Refusal(-1, str(error)))
            data, messages = b"", []
        except OSError:
            data, messages = b"", []
        for message in messages:
            self._on_message(self, message)
        if not data:
            asyncio.get_running_loop().remove_reader(self._connection)
            self._connection.close()
            self.closed = True
            self.on_close()


class Listener:
    """Has an abstract address, which leaves no file behind, and admits only the job's owner."""

    def __init__(self, on_message: OnMessage) -> None:
        self.address = f"shoal-{secrets.token_hex(8)}"
        self._on_message = on_message
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.bind("\0" + self.address)
        self._socket.listen(socket.SOMAXCONN)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def _accept(self) -> None:
        connection, _ = self._socket.accept()
        if is_own_user(connection):
            Client(connection, self._on_message)
        else:
            connection.close()
