"""Lends the terminal to one rank's debugger at a time."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable

from shoal.runtime.protocol.stdio import Answer, Prompt

# After a command such as `next`, the rank keeps the terminal if it prompts again within this many
# seconds. Otherwise it is running, and may need a waiting rank to go on.
_KEEP_TURN = 1.0


class DebuggerTurns:
    def __init__(
        self, ask: Callable[[bytes], Awaitable[bytes]], send: Callable[[Answer], None]
    ) -> None:
        self._ask = ask
        self._send = send
        self._waiting: dict[int, Prompt] = {}
        self._changed = asyncio.Condition()

    async def add(self, prompt: Prompt) -> None:
        async with self._changed:
            self._waiting[prompt.rank] = prompt
            self._changed.notify()

    async def run(self) -> None:
        rank = None
        while True:
            prompt = await self._next_prompt(rank)
            rank = prompt.rank
            label = b"[%d]<pdb>:" % rank
            line = await self._ask(label + prompt.text.replace(b"\n", b"\n" + label))
            self._send(Answer(rank, line))

    async def _next_prompt(self, holder: int | None) -> Prompt:
        async with self._changed:
            if holder is not None:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_KEEP_TURN):
                        await self._changed.wait_for(lambda: holder in self._waiting)
                        return self._waiting.pop(holder)
            await self._changed.wait_for(lambda: self._waiting)
            return self._waiting.pop(next(iter(self._waiting)))


def read_line() -> bytes:
    """Reads standard input unbuffered, so that nothing is taken beyond the line."""
    line = b""
    with contextlib.suppress(OSError):
        while not line.endswith(b"\n") and (byte := os.read(0, 1)):
            line += byte
    return line
