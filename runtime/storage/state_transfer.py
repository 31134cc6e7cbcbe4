"""Carries a commit from a node that has it straight to one that lacks it."""

import asyncio
import contextlib
import os
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Iterable

import msgspec
import zmq
import zmq.asyncio

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.base.failures import in_background
from shoal.runtime.protocol.commits import Commit, Name, Size, Source
from shoal.runtime.protocol.wire import Decoder, Message, ProtocolError, encode
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.transport import sockets

_PIECE_BYTES = 512 << 10
# Enough to keep a link busy, and few enough to bound what the sender queues.
_PIECES_AHEAD = 16
# Seconds before connecting again.
_PAUSE = 0.05


class _PieceWanted(Message, frozen=True):
    name: Name
    offset: Size


class StateTransfer:
    """Make it inside a running event loop. The context's doorkeeper decides who may fetch."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        keys: sockets.Keys,
        loopback: bool,
        checkpoints: InMemoryCheckpoints,
    ) -> None:
        self._context = zmq.asyncio.Context.shadow(context)
        self._keys, self.public_key = keys, keys[0]
        self._checkpoints = checkpoints
        self._server = self._context.socket(zmq.ROUTER)
        self.port = sockets.listen(self._server, keys[1], loopback)
        self._serving = in_background(self._serve())

    async def fetch(self, commit: Commit, source: Source, patience: float) -> None:
        """Raises PeerLost if the source sends nothing for `patience` seconds."""
        buffer = self._checkpoints.blank(commit.size)
        loop, wanted = asyncio.get_running_loop(), deque(range(0, commit.size, _PIECE_BYTES))
        try:
            async with asyncio.timeout(patience) as limit:
                while wanted:
                    async with contextlib.aclosing(self._pieces(commit, source, wanted)) as pieces:
                        async for piece in pieces:
                            os.pwrite(
                                self._checkpoints.descriptors[buffer], piece, wanted.popleft()
                            )
                            limit.reschedule(loop.time() + patience)
        except TimeoutError:
            raise PeerLost(f"{source.address} stopped sending the state") from None
        self._checkpoints.install(
            msgspec.structs.replace(commit, parts=(), shards=(), snapshot_id=""), buffer
        )

    def close(self) -> None:
        self._serving.cancel()
        self._server.close()

    async def _pieces(
        self, commit: Commit, source: Source, offsets: Iterable[int]
    ) -> AsyncGenerator[bytes, None]:
        """Until the connection breaks, which loses the requests that were under way."""
        offsets, asked = list(offsets), 0
        with contextlib.ExitStack() as opened:
            socket = opened.enter_context(self._context.socket(zmq.DEALER))
            # The default name has the socket's descriptor in it, which the next one may get too.
            name = f"inproc://breaks-{secrets.token_hex(8)}"
            breaks = opened.enter_context(socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, name))
            opened.callback(socket.disable_monitor)
            sockets.connect(socket, self._keys, source.public_key, source.address, source.port)
            poller = zmq.asyncio.Poller()
            for each in (socket, breaks):
                poller.register(each, zmq.POLLIN)
            for number, offset in enumerate(offsets):
                while asked < min(len(offsets), number + _PIECES_AHEAD):
                    await socket.send(encode(_PieceWanted(commit.name, offsets[asked])))
                    asked += 1
                await asyncio.sleep(0)  # ZeroMQ does not yield while it has data.
                if breaks in dict(await poller.poll()):
                    await asyncio.sleep(_PAUSE)
                    return
                if len(piece := await socket.recv()) != min(_PIECE_BYTES, commit.size - offset):
                    raise PeerLost(f"{source.address} no longer has that state")
                yield piece

    async def _serve(self) -> None:
        decoder = Decoder[_PieceWanted](_PieceWanted)
        while True:
            await asyncio.sleep(0)
            frames = await self._server.recv_multipart()
            with contextlib.suppress(ProtocolError, ValueError):
                sender, frame = frames
                await self._server.send_multipart([sender, self._piece(decoder.decode(frame))])

    def _piece(self, wanted: _PieceWanted) -> bytes:
        commit, buffer = self._checkpoints.newest or (None, 0)
        if commit is None or commit.name != wanted.name or wanted.offset >= commit.size:
            return b""
        size = min(_PIECE_BYTES, commit.size - wanted.offset)
        return os.pread(self._checkpoints.descriptors[buffer], size, wanted.offset)
