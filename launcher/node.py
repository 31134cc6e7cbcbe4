"""The launcher's hold on one node's daemon."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from subprocess import PIPE

from shoal.runtime.control.messages import Bootstrap, Display
from shoal.runtime.control.wire import Decoder, encode

_READ_BYTES = 1 << 18


class Node:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process = process
        self._lifeline = process.stdin
        self._display = process.stdout
        self._errors = asyncio.create_task(process.stderr.read())

    @classmethod
    async def start(cls, bootstrap: Bootstrap) -> "Node":
        process = await asyncio.create_subprocess_exec(
            # -P keeps the user's files, such as a random.py, from shadowing the daemon's imports.
            *(sys.executable, "-P", "-m", "shoal.runtime.daemon"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            # The terminal's signals then reach only the launcher, and a kill of the launcher's
            # process group spares the daemon, which cleans up.
            start_new_session=True,
        )
        node = cls(process)
        node._lifeline.write(encode(bootstrap))
        return node

    async def relay_display(self, show: Callable[[list[Display]], Awaitable[None]]) -> None:
        """Returns once the daemon has ended and all that it sent has been shown."""
        decoder = Decoder[Display](Display)
        while data := await self._display.read(_READ_BYTES):
            await show(decoder.feed(data))

    async def wait(self) -> str:
        """Waits until the daemon and all its descendants are gone, and says how it ended."""
        errors = (await asyncio.shield(self._errors)).decode(errors="replace").strip()
        status = await self._process.wait()
        return f"the daemon exited with status {status}" + (f":\n{errors}" if errors else "")

    def abandon(self) -> None:
        """Makes the daemon stop its workers and exit, whatever state the job is in."""
        self._lifeline.close()
