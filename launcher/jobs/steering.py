"""Drives the elastic coordinator from the daemons' reports, the clock and the owner's commands."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

import msgspec

from shoal.launcher.watch import remote
from shoal.launcher.watch.hangs import find_hangs
from shoal.launcher.watch.observatory import Observatory, WatchSpec
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership import events
from shoal.runtime.membership.elastic_coordinator import ElasticCoordinator
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.elastic import ElasticReport, Farewell, Formation, News, Noted, Release
from shoal.runtime.protocol.inspection import Vitals
from shoal.runtime.protocol.stdio import NodeLoss, Notice
from shoal.runtime.transport.channel import CoordinatorChannel

_POLL_SECONDS = 0.02


class Steering:
    """Make it inside a running event loop. `run` goes on answering after the job has ended."""

    def __init__(
        self,
        limits: events.Limits,
        settings: Settings,
        incarnation: int,
        announce: Callable[[Notice], None],
        watch: WatchSpec,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._limits, self._hang_timeout = limits, settings.hang_timeout
        self._announce = announce
        self._events: list[events.Event] = []
        self._has_events = asyncio.Event()
        settings = msgspec.structs.replace(settings, run_id=settings.run_id or secrets.token_hex(8))
        self.coordinator = ElasticCoordinator(limits, settings, incarnation, self._loop.time())
        self.channel = CoordinatorChannel[ElasticReport](ElasticReport)
        self.outcome: asyncio.Future[JobResult] = self._loop.create_future()
        self.observatory = Observatory(watch, self._hosts, self.channel.send)
        self._recorded_generation = 0
        self._next_news: dict[int, int] = {}
        self.before_first_generation: Callable[[], None] | None = None
        self.on_eviction: Callable[[int], None] = lambda _: None
        self.on_drain_command: Callable[[int], None] = lambda _: None

    def post(self, event: events.Event) -> None:
        self._events.append(event)
        self._has_events.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._receive())
            tasks.create_task(remote.serve(self._obey, is_elastic=True))
            tasks.create_task(self.observatory.sample())
            tasks.create_task(self._report_hangs())
            while True:
                self._step()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(self.coordinator.deadline):
                        await self._has_events.wait()

    async def _report_hangs(self) -> None:
        async for finding in find_hangs(
            self.observatory, self._hang_timeout, self._announce, self.coordinator.is_regrouping
        ):
            self.post(finding)

    def _step(self) -> None:
        batch, self._events = self._events, []
        self._has_events.clear()
        for action in self.coordinator.handle(batch, self._loop.time()):
            self._record(action)
            if isinstance(action, Notice):
                self._announce(action)
                continue
            if isinstance(action.order, Formation) and self.before_first_generation:
                self.before_first_generation()
                self.before_first_generation = None
            self.channel.send(action.node, action.order)
            if isinstance(action.order, Release) and action.order.outcome.is_eviction:
                self.on_eviction(action.node)
        if self.coordinator.outcome and not self.outcome.done():
            self.outcome.set_result(outcome := self.coordinator.outcome)
            if self._limits.is_alone:  # `launch` first hears what the daemons have saved.
                self.observatory.record("end", status=outcome.status, reason=outcome.reason)

    def _record(self, action: events.Action) -> None:
        match action:
            case NodeLoss(host=host, reason=reason, silence=silence):
                self.observatory.record("fault", host=host, reason=reason, silence=silence)
            case events.Send(order=Formation(number=number, seats=seats)) if (
                seats and number > self._recorded_generation
            ):
                self._recorded_generation, size = number, sum(len(seat.slots) for seat in seats)
                self.observatory.record("generation", number=number, size=size, nodes=len(seats))

    def _hosts(self) -> dict[int, str]:
        return {id: node.host for id, node in self.coordinator.nodes.items() if node.status}

    async def _receive(self) -> None:
        while True:
            node, report = await self.channel.receive()
            if isinstance(report, Farewell):
                self.post(events.Lost(node, report.reason, has_exited=True))
            elif isinstance(report, Vitals):
                self.observatory.hear(node, report)
            elif isinstance(report, News):
                self._note(node, report)
            else:
                self.observatory.note_snapshot(report.saved)
                self.post(events.Heard(node, report))

    def _note(self, node: int, news: News) -> None:
        """A restarted coordinator takes up the count where it finds it."""
        if news.number == self._next_news.setdefault(node, news.number):
            self._next_news[node] += 1
            self.observatory.hear(node, news.sighting)
        self.channel.send(node, Noted(self._next_news[node] - 1))

    async def _obey(self, command: remote.Command) -> remote.Reply:
        if self.outcome.done():
            return JobResult(1, "the job has ended")
        if isinstance(command, remote.Look):
            return await self.observatory.survey()
        if isinstance(command, remote.Resize):
            return self._resize(command.size)
        return await self._drain(command.host)

    def _resize(self, size: int) -> JobResult:
        limits = self._limits
        if size < limits.minimum:
            return JobResult(1, f"{size} is below the job's --min-np of {limits.minimum}")
        if limits.maximum and size > limits.maximum:
            return JobResult(1, f"{size} is above the job's --max-np of {limits.maximum}")
        room = sum(node.capacity for node in self.coordinator.nodes.values() if not node.is_leaving)
        self.post(events.Resize(size))
        return JobResult(
            0, f"resizing to {size}" + f"; the hosts have {room} slots now" * (room < size)
        )

    async def _drain(self, host: str) -> JobResult:
        nodes = self.coordinator.nodes
        chosen = {id for id, node in nodes.items() if node.host.lower() == host.lower()}
        if not chosen:
            known = ", ".join(sorted({node.host for node in nodes.values()})) or "none yet"
            return JobResult(1, f"the job has no host {host!r}; it has {known}")
        room = sum(n.capacity for id, n in nodes.items() if id not in chosen and not n.is_leaving)
        if room < self._limits.minimum and not self._limits.is_open:
            return JobResult(1, f"without {host}, the job would be below its --min-np")
        for id in chosen:
            self.on_drain_command(id)
            self.post(events.Drain(id))
        while chosen & nodes.keys() and not self.outcome.done():
            await asyncio.sleep(_POLL_SECONDS)
        return JobResult(0, f"{host} has left the job")
