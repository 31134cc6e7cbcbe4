"""Serves the node's commits to its workers, and fetches those that it lacks."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.base.failures import in_background
from shoal.runtime.base.settings import Settings
from shoal.runtime.daemon.clients import Client
from shoal.runtime.protocol.commits import (
    CommitRequest,
    Denied,
    Held,
    Load,
    Newest,
    Obtain,
    Reserve,
    Source,
)
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.protocol.tables import SettleTables
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.state_transfer import StateTransfer
from shoal.runtime.storage.store import CommitStore


class CommitService:
    def __init__(
        self,
        settings: Settings,
        warn: Callable[[Notice], None],
        on_cut_off: Callable[[str], None],
        shard_store: ShardStore,
    ) -> None:
        loop = asyncio.get_running_loop()

        def warn_from_any_thread(text: str) -> None:
            loop.call_soon_threadsafe(warn, Notice(text))

        self.store = CommitStore(settings, warn_from_any_thread, shard_store)
        self._patience = 2 * settings.heartbeat_timeout
        self._on_cut_off = on_cut_off
        # Only one of loading and fetching may fill a buffer at a time.
        self._turn = asyncio.Lock()
        self._fetch: asyncio.Task[None] | None = None
        self._quiet_fetch: asyncio.Task[None] | None = None

    def ask(
        self,
        client: Client,
        request: CommitRequest | SettleTables,
        state_transfer: StateTransfer | None,
        at: str,
    ) -> None:
        if isinstance(request, Reserve | Newest) and self._quiet_fetch:
            self._quiet_fetch.cancel()
        if isinstance(request, Obtain) and not request.waits:
            assert state_transfer
            self._quiet_fetch = in_background(self._obtain_quietly(request, state_transfer))
            self._reply(client, Held())
        elif isinstance(request, Newest | Obtain | Load | SettleTables):
            in_background(self._answer_slowly(client, request, state_transfer, at))
        else:
            self._reply(client, self.store.answer(request))

    def cancel_fetch(self) -> None:
        for task in filter(None, (self._fetch, self._quiet_fetch)):
            task.cancel()

    async def _answer_slowly(
        self,
        client: Client,
        request: Newest | Obtain | Load | SettleTables,
        state_transfer: StateTransfer | None,
        address: str,
    ) -> None:
        async with self._turn:
            if isinstance(request, Obtain):
                assert state_transfer
                reply = await self._obtain(request, state_transfer)
            elif isinstance(request, Load | SettleTables):
                reply = await asyncio.to_thread(self.store.answer, request)
            else:
                reply = self.store.answer(request)
        if isinstance(reply, Held) and state_transfer:
            source = Source(address, state_transfer.port, state_transfer.public_key)
            reply = msgspec.structs.replace(reply, source=source)
        self._reply(client, reply)

    async def _obtain(self, obtain: Obtain, state_transfer: StateTransfer) -> Held | Denied:
        self._fetch = asyncio.create_task(
            state_transfer.fetch(obtain.commit, obtain.source, self._patience)
        )
        try:
            await self._fetch
        except asyncio.CancelledError:
            return Denied("PeerLost", "the generation ended while the state was on its way")
        except (PeerLost, MemoryError, OSError) as error:
            if isinstance(error, PeerLost):
                self._on_cut_off(str(error))
            return Denied(type(error).__name__, str(error))
        finally:
            self._fetch = None
        self.store.note_obtained()
        return Held()

    async def _obtain_quietly(self, obtain: Obtain, state_transfer: StateTransfer) -> None:
        """The workers have the state already, and the next commit meets any lasting trouble."""
        async with self._turn:
            self.store.note_obtained()
            with contextlib.suppress(PeerLost, MemoryError, OSError):
                await state_transfer.fetch(obtain.commit, obtain.source, self._patience)

    def _reply(self, client: Client, reply: Held | Denied) -> None:
        buffer = reply.buffer if isinstance(reply, Held) else None
        client.send(reply, [] if buffer is None else [self.store.checkpoints.descriptors[buffer]])
