"""The daemon's hold on a fork server."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from shoal.runtime.base import import_journal
from shoal.runtime.base.machine import memory_file
from shoal.runtime.base.programs import split_python_command
from shoal.runtime.daemon.warming import is_per_worker


@dataclass(frozen=True)
class Birth:
    label: int
    command: list[bytes]
    environment: dict[bytes, bytes]
    outputs: list[int]


class Journal:
    """The file in which the node's first worker notes its imports."""

    def __init__(self) -> None:
        self._descriptor = memory_file("shoal-imports")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._descriptor).st_size

    def variables_for(self, environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
        is_first = environment[b"HOROVOD_LOCAL_RANK"] == b"0"
        return {import_journal.VARIABLE.encode(): self.path.encode()} if is_first else {}


def can_fork(command: list[bytes]) -> bool:
    try:
        split_python_command(list(map(os.fsdecode, command)))
    except ValueError:
        return False
    return True


class ForkServer:
    """Calls `on_birth(label, pid)` for each worker. One request is with the server at a time.

    `modules` has their names, with commas between them, or is the path of a Journal.
    """

    def __init__(
        self,
        command: list[bytes],
        environment: dict[bytes, bytes],
        modules: str,
        on_birth: Callable[[int, int], None],
    ) -> None:
        self._on_birth = on_birth
        # No module may take the first worker's rank for its own.
        self._environment = {
            name: text
            for name, text in environment.items()
            if not (b"RANK" in name and is_per_worker(os.fsdecode(name)))
        }
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        python, rest = split_python_command([os.fsdecode(word) for word in command])
        server = ["-P", "-m", "shoal.runtime.daemon.fork_server", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                [*python, *server, modules, *rest],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._socket.setblocking(False)
        self._requests: deque[Birth] = deque()
        asyncio.get_running_loop().add_reader(self._socket, self.collect)

    @property
    def unborn(self) -> list[Birth]:
        return list(self._requests)

    def suits(self, environment: dict[bytes, bytes]) -> bool:
        """It does not, say, if the worker is to have another number of threads."""
        changed = self._changes(environment).keys() - {"SHOAL_ELASTIC", import_journal.VARIABLE}
        return all(map(is_per_worker, changed))

    def fork(self, birth: Birth) -> None:
        self._requests.append(replace(birth, outputs=list(map(os.dup, birth.outputs))))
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

    def _changes(self, environment: dict[bytes, bytes]) -> dict[str, str]:
        return {
            os.fsdecode(name): os.fsdecode(text)
            for name, text in environment.items()
            if self._environment.get(name) != text
        }

    def _send_next(self) -> None:
        birth = self._requests[0]
        request = json.dumps([birth.label, self._changes(birth.environment)]).encode()
        with contextlib.suppress(ConnectionError):  # Its exit will tell.
            socket.send_fds(self._socket, [request], birth.outputs)

    def _drop_request(self) -> None:
        for descriptor in self._requests.popleft().outputs:
            os.close(descriptor)
