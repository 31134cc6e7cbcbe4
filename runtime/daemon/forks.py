"""The daemon's hold on a fork server."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Sequence

from shoal.runtime.base.programs import split_python_command


class ForkServer:
    """Calls `on_birth(label, pid)` for each worker. One request is with the server at a time."""

    def __init__(
        self,
        command: list[bytes],
        environment: dict[bytes, bytes],
        modules: Sequence[str],
        on_birth: Callable[[int, int], None],
    ) -> None:
        self._on_birth = on_birth
        # No module may take the first worker's rank for its own.
        self._environment = {
            name: text for name, text in environment.items() if b"RANK" not in name
        }
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        python, rest = split_python_command([os.fsdecode(word) for word in command])
        server = ["-P", "-m", "shoal.runtime.daemon.fork_server", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [*python, *server, ",".join(modules), *rest],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._socket.setblocking(False)
        self._requests: deque[tuple[int, bytes, list[int]]] = deque()
        asyncio.get_running_loop().add_reader(self._socket, self.collect)

    @property
    def unborn(self) -> list[int]:
        return [label for label, _, _ in self._requests]

    def fork(self, label: int, environment: dict[bytes, bytes], outputs: list[int]) -> None:
        changes = {
            os.fsdecode(name): os.fsdecode(text)
            for name, text in environment.items()
            if self._environment.get(name) != text
        }
        request = json.dumps([label, changes]).encode()
        self._requests.append((label, request, [os.dup(each) for each in outputs]))
        if len(self._requests) == 1:
            self._send_next()

    def collect(self) -> None:
        """Call this for each child that is reaped, since a worker may end right after its birth."""
        try:
            reply = self._socket.recv(256)
        except BlockingIOError:
            return
        except ConnectionError:
            reply = b""
        if not reply:
            asyncio.get_running_loop().remove_reader(self._socket)
            return
        self._drop_request()
        self._on_birth(*json.loads(reply))
        if self._requests:
            self._send_next()

    def close(self) -> bytes:
        """Returns the end of what it printed."""
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        while self._requests:
            self._drop_request()
        with self._output as output:
            return os.pread(output.fileno(), 1 << 16, max(0, output.seek(0, 2) - (1 << 16)))

    def _send_next(self) -> None:
        _, request, outputs = self._requests[0]
        with contextlib.suppress(ConnectionError):  # Its exit will tell.
            socket.send_fds(self._socket, [request], outputs)

    def _drop_request(self) -> None:
        for descriptor in self._requests.popleft()[2]:
            os.close(descriptor)
