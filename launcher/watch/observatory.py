"""Asks a job's daemons how their ranks are, and tells the owner, the log and the metrics."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from shoal.launcher.watch.survey import SnapshotStatus, Survey, compare
from shoal.runtime.protocol.commits import Saved
from shoal.runtime.protocol.inspection import Fault, Inspect, Sighting, Vitals

if TYPE_CHECKING:
    from shoal.launcher.watch.event_log import EventLog
    from shoal.launcher.watch.metrics import Metrics

# In seconds: between two looks, for a daemon to answer, and for its waits to reach the hub.
_PERIOD = 1.0
_PATIENCE = 2.0
_RELAY = 0.1
# A long job's log gets a sample less often, down to this.
_LONGEST_PERIOD = 30.0
_MOST_STACKS = 16


@dataclass(frozen=True)
class WatchSpec:
    log: "EventLog | None" = None
    metrics: "Metrics | None" = None


class Observatory:
    """`hosts` gives the nodes that can be asked. Make it inside a running event loop."""

    def __init__(
        self,
        spec: WatchSpec,
        hosts: Callable[[], dict[int, str]],
        send: Callable[[int, Inspect], None],
    ) -> None:
        self._spec, self._hosts, self._send = spec, hosts, send
        self._numbers = itertools.count()
        self.snapshot: Saved | None = None
        self._answers: dict[int, asyncio.Queue[tuple[int, Vitals]]] = {}

    def record(self, event: str, **facts: Any) -> None:
        if self._spec.log:
            self._spec.log.write(event, **facts)
        if self._spec.metrics:
            self._spec.metrics.count(event)

    def note_snapshot(self, saved: Saved | None) -> None:
        """Several nodes may tell of one, and again and again."""
        if saved and (not self.snapshot or saved.sequence > self.snapshot.sequence):
            self.snapshot = saved
            facts = {"sequence": saved.sequence, "step": saved.step, "location": saved.location}
            self.record("snapshot", **facts, age=_age(saved))

    def hear(self, node: int, sighting: Sighting) -> None:
        if isinstance(sighting, Vitals):
            if sighting.number in self._answers:
                self._answers[sighting.number].put_nowait((node, sighting))
        else:
            event = "fault" if isinstance(sighting, Fault) else "recovery"
            self.record(event, **msgspec.structs.asdict(sighting))

    async def survey(self) -> Survey:
        hosts = self._hosts()
        await self._look(hosts, with_waits=True)
        await asyncio.sleep(_RELAY)
        earlier = await self._look(hosts, with_waits=True)
        await asyncio.sleep(_PERIOD)
        survey = compare(earlier, await self._look(hosts, with_waits=True), hosts)
        if missing := sorted({rank for each in survey.stuck for rank in each.missing_ranks}):
            stacks = await self.stacks(missing)
            for rank in survey.ranks:
                rank.stack = stacks.get(rank.rank)
        return self._with_snapshot(survey)

    async def look_at_all(self) -> dict[int, Vitals]:
        """Empty unless every node answers."""
        hosts = self._hosts()
        answers = await self._look(hosts, with_waits=True)
        return answers if len(answers) == len(hosts) else {}

    async def stacks(
        self, ranks: Sequence[int], is_thorough: bool = False
    ) -> dict[int, str | None]:
        """Of the first few of those ranks."""
        asked = tuple(ranks[:_MOST_STACKS])
        answers = await self._look(self._hosts(), stacks=asked, is_thorough=is_thorough)
        return {r.rank: r.stack for each in answers.values() for r in each.ranks if r.rank in asked}

    async def sample(self) -> None:
        """Returns at once if nobody wants samples."""
        log, metrics, started = self._spec.log, self._spec.metrics, time.monotonic()
        earlier: dict[int, Vitals] = {}
        sent: dict[int, int] = {}
        while log or metrics:
            hosts = self._hosts()
            later = await self._look(hosts, with_traffic=bool(log))
            sent |= {node: each.sent_bytes for node, each in later.items() if each.sent_bytes}
            survey, earlier = compare(earlier, later, hosts), later
            if metrics:
                metrics.survey = self._with_snapshot(survey)
            if log and survey.ranks:
                least_gap = min(_LONGEST_PERIOD, (time.monotonic() - started) / 300)
                log.write_sample(survey, sum(sent.values()), least_gap)
            await asyncio.sleep(_PERIOD)

    def _with_snapshot(self, survey: Survey) -> Survey:
        if not (saved := self.snapshot):
            return survey
        shown = SnapshotStatus(saved.sequence, saved.step, saved.location, _age(saved))
        return msgspec.structs.replace(survey, snapshot=shown)

    async def _look(self, hosts: dict[int, str], **wishes: Any) -> dict[int, Vitals]:
        order = Inspect(next(self._numbers), **wishes)
        found: dict[int, Vitals] = {}
        answers = self._answers[order.number] = asyncio.Queue[tuple[int, Vitals]]()
        for node in hosts:
            self._send(node, order)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while len(found) < len(hosts):
                        node, found[node] = await answers.get()
        finally:
            del self._answers[order.number]
        return found


def _age(saved: Saved) -> float:
    return round(max(0.0, time.time() - saved.time), 3)
