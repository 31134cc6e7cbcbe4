"""The launcher's hold on one node's daemon."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Awaitable, Callable
from subprocess import PIPE
from typing import IO

from shoal.launcher.hosts.slurm import srun_environment
from shoal.launcher.hosts.starters import Starter
from shoal.runtime.protocol.control import Bootstrap
from shoal.runtime.protocol.stdio import Display
from shoal.runtime.protocol.wire import GREETING, Decoder, Message, encode

_READ_BYTES = 1 << 18
_ERROR_BYTES = 4096
_SSH_FAILED = 255


class DaemonProcess:
    def __init__(
        self, starter: Starter, process: asyncio.subprocess.Process, errors: IO[bytes]
    ) -> None:
        assert process.stdin
        assert process.stdout
        self._name, self.host = starter.name, starter.host
        self._process = process
        self._lifeline = process.stdin
        self._display = process.stdout
        self._errors = errors

    @classmethod
    async def start(cls, starter: Starter, bootstrap: Bootstrap) -> "DaemonProcess":
        # Not a pipe, which ssh's shared connection would hold open long after the daemon's end.
        errors = tempfile.TemporaryFile()  # noqa: SIM115
        process = await asyncio.create_subprocess_exec(
            *starter.command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=errors,
            env=srun_environment(os.environ) if starter.name == "srun" else None,
            # The terminal's signals then reach only the launcher, and a kill of the launcher's
            # process group spares the daemon, which cleans up.
            start_new_session=True,
        )
        node = cls(starter, process, errors)
        node.tell(bootstrap)
        return node

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    @property
    def has_lost_connection(self) -> bool:
        """If so, the daemon may still be running."""
        return self._name == "ssh" and self._process.returncode == _SSH_FAILED

    async def relay_display(self, show: Callable[[list[Display]], Awaitable[None]]) -> None:
        """Returns once the daemon has ended and all that it sent has been shown."""
        data = b""
        while GREETING not in data:
            if not (more := await self._display.read(_READ_BYTES)):
                return
            data = data[-len(GREETING) :] + more
        decoder = Decoder[Display](Display)
        await show(decoder.feed(data.partition(GREETING)[2]))
        while data := await self._display.read(_READ_BYTES):
            await show(decoder.feed(data))

    async def wait(self) -> str:
        """Waits until the daemon and all its descendants are gone, and says how it ended."""
        status = await self._process.wait()
        if self._errors.closed:
            return ""
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(self._errors.fileno(), _ERROR_BYTES, max(0, size - _ERROR_BYTES))
        lines = tail.decode(errors="replace").strip().splitlines()
        return f"{self._name} exited with status {status}" + "".join(
            f"\n  {line}" for line in lines
        )

    def tell(self, message: Message) -> None:
        if not self._lifeline.is_closing():
            self._lifeline.write(encode(message))

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.send_signal(number)

    def close(self) -> None:
        self._lifeline.close()
        self._errors.close()

    def abandon(self) -> None:
        """Makes the daemon stop its workers and exit, whatever state the job is in."""
        self._lifeline.close()

    def cut_off(self) -> None:
        """Ends an ssh or srun that does not end by itself."""
        self.abandon()
        if self.is_running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)
                os.killpg(self._process.pid, signal.SIGCONT)
