"""Work that grows with the state leaves the loop that sends heartbeats free."""

import asyncio
import os
import random
import socket
import threading

from shoal.runtime import _core
from shoal.runtime.base.settings import Settings
from shoal.runtime.daemon.memory import Memory
from shoal.runtime.daemon.peers import Peers
from shoal.runtime.protocol.commits import Commit, Source
from shoal.runtime.protocol.control import Bootstrap
from shoal.runtime.protocol.tables import Spec
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from support.jobs import wait_until


def test_memory_is_freed_behind_the_next_generation(monkeypatch):
    may_free, punch_hole = threading.Event(), _core.punch_hole
    monkeypatch.setattr(_core, "punch_hole", lambda *hole: may_free.wait(20) and punch_hole(*hole))

    async def scenario():
        memory = Memory(Settings(), print, print)
        file = memory.arena.descriptor
        table = memory.shard_store.open((1, 0), Spec("t", "float32", 4))
        for offset in (memory.arena.allocate(4096, None), table.allocations.kept + (1 << 20)):
            os.pwrite(file, b"used", offset)
        memory.sweep()
        assert (os.fstat(file).st_blocks > 0, memory.shard_store.listing().shards) == (True, [])
        may_free.set()
        wait_until(lambda: os.fstat(file).st_blocks == 0, "the memory to be freed", 10)

    asyncio.run(scenario())


def test_a_state_crosses_a_connection_that_is_reset_again_and_again():
    data, resets = random.Random(0).randbytes(12 << 20), []

    async def scenario():
        memories = InMemoryCheckpoints(0, False), InMemoryCheckpoints(0, False)
        source, target = (Peers(Bootstrap(n, 2, Settings(), True), memories[n]) for n in range(2))
        await source.probe([await each.open() for each in (source, target)])
        buffer, commit = memories[0].blank(len(data)), Commit(1, 1, len(data), 0, 0)
        os.pwrite(memories[0].descriptors[buffer], data, 0)
        memories[0].install(commit, buffer)

        async def copy(reader, writer):
            passed = 0
            while passed < 3 << 20 and (piece := await reader.read(1 << 16)):
                writer.write(piece)
                passed += len(piece)
            resets.append(passed)
            writer.transport.abort()

        async def proxy(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(
                "127.0.0.1", source.state_transfer.port
            )
            copies = (copy(reader, far_writer), copy(far_reader, writer))
            await asyncio.gather(*copies, return_exceptions=True)

        listener = socket.create_server(("127.0.0.1", 0))
        server = await asyncio.start_server(proxy, sock=listener)
        through = Source("127.0.0.1", listener.getsockname()[1], source.state_transfer.public_key)
        await target.state_transfer.fetch(commit, through, patience=60)
        assert os.pread(memories[1].descriptors[memories[1].newest[1]], len(data), 0) == data
        for each in (server, source, target):
            each.close()

    asyncio.run(scenario())
    assert sum(passed >= 3 << 20 for passed in resets) >= 4
