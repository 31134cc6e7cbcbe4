"""Carries the workers' output to the launcher."""

import asyncio
import contextlib
import fcntl
import os
from typing import IO

import msgspec

from shoal.runtime.base.failures import in_background
from shoal.runtime.protocol.stdio import Display, Output
from shoal.runtime.protocol.wire import GREETING, encode

# Above this backlog the workers' pipes are left unread, so that the workers wait for a slow reader.
_BACKLOG_BYTES = 1 << 20
_TAIL_BYTES = 64 << 10


class Relay:
    """Writes messages to a pipe without ever blocking the event loop."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._backlog = bytearray(GREETING)
        self._loop = asyncio.get_running_loop()
        self.has_room = asyncio.Event()
        self.flushed = asyncio.Event()
        self._flush()

    def send(self, message: Display) -> None:
        self._backlog += encode(message)
        self._flush()

    def _flush(self) -> None:
        try:
            del self._backlog[: os.write(self._descriptor, self._backlog)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._backlog.clear()
        (self.has_room.set if len(self._backlog) < _BACKLOG_BYTES else self.has_room.clear)()
        if self._backlog:
            self.flushed.clear()
            self._loop.add_writer(self._descriptor, self._flush)
        else:
            self.flushed.set()
            self._loop.remove_writer(self._descriptor)


class OutputPipe:
    """One of a worker's two output streams. `tail` is the end of what it has carried."""

    def __init__(self, end: Output, pipe: IO[bytes], relay: Relay) -> None:
        """`end` is its last message, and the pattern for the others."""
        os.set_blocking(pipe.fileno(), False)
        self.tail = b""
        self._last_message = end
        self._pipe = pipe
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._listening = in_background(self._listen_when_there_is_room())

    def drain(self) -> None:
        """Forwards all that has been written so far, even if the relay is full."""
        if self._pipe.closed:
            return
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe.fileno(), fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
            if data:
                self.tail = (self.tail + data)[-_TAIL_BYTES:]
                self._relay.send(msgspec.structs.replace(self._last_message, data=data))
            else:
                self._end()

    def close(self) -> None:
        self.drain()
        if not self._pipe.closed:
            self._end()

    def _end(self) -> None:
        self._listening.cancel()
        self._loop.remove_reader(self._pipe)
        self._pipe.close()
        self._relay.send(self._last_message)

    async def _listen_when_there_is_room(self) -> None:
        await self._relay.has_room.wait()
        self._loop.add_reader(self._pipe, self._on_readable)

    def _on_readable(self) -> None:
        if self._relay.has_room.is_set():
            self.drain()
        else:
            self._loop.remove_reader(self._pipe)
            self._listening = in_background(self._listen_when_there_is_room())
