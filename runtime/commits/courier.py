"""Carries a commit from a node that has it straight to one that lacks it."""

import asyncio
import contextlib
import os

import msgspec
import zmq
import zmq.asyncio

from shoal.runtime.commits.messages import Commit, Name, Size, Source
from shoal.runtime.commits.vault import Vault
from shoal.runtime.control import sockets
from shoal.runtime.control.wire import Decoder, Message, ProtocolError, encode
from shoal.runtime.errors import PeerLost

_PIECE_BYTES = 512 << 10
# Enough to keep a link busy, and few enough to bound what the sender queues.
_PIECES_AHEAD = 16


class _PieceWanted(Message, frozen=True):
    name: Name
    offset: Size


class Courier:
    """Make it inside a running event loop. The context's doorkeeper decides who may fetch."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        keys: sockets.Keys,
        loopback: bool,
        vault: Vault,
    ) -> None:
        self._context = zmq.asyncio.Context.shadow(context)
        self._keys, self.public_key = keys, keys[0]
        self._vault = vault
        self._server = self._context.socket(zmq.ROUTER)
        self.port = sockets.listen(self._server, keys[1], loopback)
        self._serving = asyncio.create_task(self._serve())

    async def fetch(self, commit: Commit, source: Source, patience: float) -> None:
        """Raises PeerLost if the source sends nothing for `patience` seconds."""
        buffer = self._vault.blank(commit.size)
        offsets = range(0, commit.size, _PIECE_BYTES)
        with self._context.socket(zmq.DEALER) as socket:
            sockets.connect(socket, self._keys, source.public_key, source.address, source.port)
            asked = 0
            for number, offset in enumerate(offsets):
                while asked < min(len(offsets), number + _PIECES_AHEAD):
                    await socket.send(encode(_PieceWanted(commit.name, offsets[asked])))
                    asked += 1
                piece = await socket.recv() if await socket.poll(1000 * patience) else b""
                if len(piece) != min(_PIECE_BYTES, commit.size - offset):
                    raise PeerLost(f"{source.address} stopped sending the state")
                os.pwrite(self._vault.descriptors[buffer], piece, offset)
        self._vault.install(
            msgspec.structs.replace(commit, parts=(), shards=(), snapshot_id=""), buffer
        )

    def close(self) -> None:
        self._serving.cancel()
        self._server.close()

    async def _serve(self) -> None:
        decoder = Decoder[_PieceWanted](_PieceWanted)
        while True:
            frames = await self._server.recv_multipart()
            with contextlib.suppress(ProtocolError, ValueError):
                sender, frame = frames
                await self._server.send_multipart([sender, self._piece(decoder.decode(frame))])

    def _piece(self, wanted: _PieceWanted) -> bytes:
        commit, buffer = self._vault.newest or (None, 0)
        if commit is None or commit.name != wanted.name or wanted.offset >= commit.size:
            return b""
        size = min(_PIECE_BYTES, commit.size - wanted.offset)
        return os.pread(self._vault.descriptors[buffer], size, wanted.offset)
