"""Measures a node's ranks, when the coordinator asks."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Mapping, Sequence

import psutil

from shoal.runtime.daemon.clients import Client
from shoal.runtime.protocol.collectives import Stall
from shoal.runtime.protocol.inspection import Inspect, RankVitals, Vitals, WantStack

# Seconds for a worker to send its stack, which it cannot while it is stopped or holds the GIL.
_PATIENCE = 1.0
_MOST_WAITS = 1000


class Examiner:
    def __init__(self, host: str) -> None:
        self._host = host
        self._stacks: dict[Client, asyncio.Future[str]] = {}
        self._shares: weakref.WeakKeyDictionary[Client, float] = weakref.WeakKeyDictionary()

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
    ) -> Vitals:
        now, ranks = time.monotonic(), []
        stacks = {rank: self._ask(members[rank]) for rank in members if rank in order.stacks}
        if stacks:
            await asyncio.wait(stacks.values(), timeout=_PATIENCE)
        for (rank, client), (steps, waited_ns) in zip(members.items(), counters, strict=True):
            with (
                contextlib.suppress(psutil.Error),
                (process := psutil.Process(client.pid)).oneshot(),
            ):
                usage = (sum(process.cpu_times()[:2]), process.memory_info().rss)
                stack = stacks[rank].result() if rank in stacks and stacks[rank].done() else None
                is_stopped = process.status() == psutil.STATUS_STOPPED
                measured = (steps, waited_ns / 1e9, *usage, is_stopped)
                share = self._shares.get(client)
                ranks.append(RankVitals(rank, client.pid, *measured, stack, share))
        waits = [(each.identity, each.what, each.missing) for each in stalls[:_MOST_WAITS]]
        return Vitals(order.number, self._host, generation, now, ranks, waits)

    def _ask(self, client: Client) -> "asyncio.Future[str]":
        self._stacks = {each: stack for each, stack in self._stacks.items() if not each.closed}
        if client not in self._stacks:
            self._stacks[client] = asyncio.get_running_loop().create_future()
            client.send(WantStack())
        return self._stacks[client]
