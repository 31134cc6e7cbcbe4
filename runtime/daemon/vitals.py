"""Measures a node's ranks, when the coordinator asks."""

import asyncio
import contextlib
import math
import os
import time
import weakref
from collections.abc import Collection, Mapping, Sequence

import psutil

from shoal.runtime.daemon.clients import Client
from shoal.runtime.daemon.traffic import Traffic
from shoal.runtime.protocol.collectives import Stall
from shoal.runtime.protocol.inspection import (
    DUMP_SIGNAL,
    Delay,
    Inspect,
    RankVitals,
    Vitals,
    WantStack,
)

# Seconds for a worker to send its stack, which it cannot while it is stopped or holds the GIL.
_PATIENCE = 1.0
# Before a signal is used, which is not quite safe while Python runs; and for its dump.
_PATIENCE_BEFORE_SIGNAL, _DUMP_SECONDS = 0.5, 0.1
_MOST_DUMPED = 32 << 10
_MOST_WAITS = 1000


class Examiner:
    def __init__(self, host: str) -> None:
        self._host, self._traffic = host, Traffic()
        self._stacks: dict[Client, asyncio.Future[str]] = {}
        self._shares: weakref.WeakKeyDictionary[Client, float] = weakref.WeakKeyDictionary()
        self._delays: dict[Client, Delay] = {}

    def note_delay(self, client: Client, delay: Delay) -> None:
        self._delays = {c: each for c, each in self._delays.items() if not c.closed}
        self._delays[client] = delay

    def note_share(self, client: Client, fraction: float) -> None:
        self._shares[client] = fraction

    def note_stack(self, client: Client, text: str) -> None:
        if wanted := self._stacks.pop(client, None):
            wanted.set_result(text)

    async def examine(
        self,
        order: Inspect,
        generation: int,
        members: Mapping[int, Client],
        counters: Sequence[tuple[int, int]],
        stalls: list[Stall],
        has_ended: bool,
        debugged: Collection[Client],
    ) -> Vitals:
        now, ranks = time.monotonic(), []
        asked = {rank: client for rank, client in members.items() if rank in order.stacks}
        texts = await asyncio.gather(*(self._stack(c, order.is_thorough) for c in asked.values()))
        stacks = dict(zip(asked, texts, strict=True))
        # A worker has several connections.
        delays = {client.pid: delay for client, delay in self._delays.items() if not client.closed}
        delays |= {client.pid: Delay(math.inf) for client in debugged}
        for (rank, client), (steps, waited_ns) in zip(members.items(), counters, strict=True):
            with (
                contextlib.suppress(psutil.Error),
                (process := psutil.Process(client.pid)).oneshot(),
            ):
                usage = (waited_ns / 1e9, sum(process.cpu_times()[:2]), process.memory_info().rss)
                is_stopped = process.status() == psutil.STATUS_STOPPED
                measured = (steps, *usage, is_stopped, stacks.get(rank), self._shares.get(client))
                delay = delays.get(client.pid, Delay())
                ranks.append(RankVitals(rank, client.pid, *measured, delay, client.closed))
        waits = [(each.identity, each.what, each.missing) for each in stalls[:_MOST_WAITS]]
        sent = self._traffic.sent_bytes() if order.with_traffic else 0
        return Vitals(order.number, self._host, generation, now, ranks, waits, has_ended, sent)

    async def _stack(self, client: Client, is_thorough: bool) -> str | None:
        self._stacks = {each: stack for each, stack in self._stacks.items() if not each.closed}
        if client not in self._stacks:
            self._stacks[client] = asyncio.get_running_loop().create_future()
            client.send(WantStack(is_thorough))
        stack = self._stacks[client]
        await asyncio.wait([stack], timeout=_PATIENCE_BEFORE_SIGNAL if is_thorough else _PATIENCE)
        if stack.done():
            return stack.result()
        return await _dump(client) if is_thorough and client.is_connected() else None


async def _dump(client: Client) -> str | None:
    with (
        contextlib.suppress(OSError),
        open(f"/proc/{client.pid}/fd/{client.dump_file}", "rb") as file,
    ):
        file.seek(0, os.SEEK_END)
        os.kill(client.pid, DUMP_SIGNAL)
        await asyncio.sleep(_DUMP_SECONDS)
        return file.read(_MOST_DUMPED).decode(errors="replace") or None
    return None
