"""Runs a job of fixed size: feeds the coordinator its events and carries out its actions."""

import asyncio
import secrets

from shoal.launcher.hosts.starters import Starter
from shoal.launcher.jobs.job import Job
from shoal.launcher.jobs.spec import JobSpec
from shoal.launcher.watch import remote
from shoal.launcher.watch.hangs import find_hangs
from shoal.launcher.watch.observatory import Observatory
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.membership import fixed_coordinator as control
from shoal.runtime.protocol.control import Bootstrap, Generation, JobResult, Report, Stalled
from shoal.runtime.protocol.inspection import Sighting
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.transport.channel import CoordinatorChannel


class FixedJob(Job):
    """There is one starter for each node of the table."""

    def __init__(self, spec: JobSpec, starters: list[Starter], table: RankTable) -> None:
        super().__init__(spec)
        self._starters = starters
        self._events: asyncio.Queue[control.Event] = asyncio.Queue()
        hosts = [starter.host for starter in starters]
        self._coordinator = control.Coordinator(
            table,
            hosts,
            spec.settings,
            spec.settings.run_id or secrets.token_hex(8),
            self._loop.time(),
        )
        self._channel = CoordinatorChannel[Report](Report, self._on_silence)
        self._observatory = Observatory(spec.watch, self._hosts, self._channel.send)

    async def _supervise(self) -> JobResult:
        loopback = not any(starter.is_remote for starter in self._starters)
        credentials, nodes = await self._channel.open(loopback), len(self._starters)
        for id, starter in enumerate(self._starters):
            bootstrap = Bootstrap(id, nodes, self._spec.settings, loopback, credentials=credentials)
            await self._start_node(starter, bootstrap)
        self._in_background(self._receive_reports())
        self._in_background(self._observatory.sample())
        self._in_background(self._fail_on_hangs())
        self._in_background(remote.serve(self._obey, is_elastic=False))
        while True:
            try:
                async with asyncio.timeout_at(self._coordinator.deadline):
                    event = await self._events.get()
            except TimeoutError:
                event = control.Tick()
            for action in self._coordinator.handle(event, self._loop.time()):
                match action:
                    case control.Send(node, order):
                        self._channel.send(node, order)
                        if isinstance(order, Generation) and node == 0:
                            facts = {"size": order.table.size, "nodes": nodes}
                            self._observatory.record("generation", number=order.number, **facts)
                    case Notice():
                        self._screen.announce(action)
                    case JobResult():
                        self._observatory.record("end", status=action.status, reason=action.reason)
                        return action

    async def _receive_reports(self) -> None:
        while True:
            node, report = await self._channel.receive()
            if isinstance(report, Sighting):
                self._observatory.hear(node, report)
            else:
                self._events.put_nowait(control.Reported(node, report))

    async def _fail_on_hangs(self) -> None:
        timeout = self._spec.settings.hang_timeout
        async for finding in find_hangs(self._observatory, timeout, self._screen.announce):
            if finding.is_fatal:
                self._events.put_nowait(control.Reported(0, Stalled(finding.text)))

    async def _obey(self, command: remote.Command) -> remote.Reply:
        if isinstance(command, remote.Look):
            return await self._observatory.survey()
        return JobResult(1, "the job has a fixed size")

    def _hosts(self) -> dict[int, str]:
        return {id: each.host for id, each in enumerate(self._starters) if self._is_in_touch(id)}

    def _on_silence(self, id: int, seconds: float) -> None:
        if id in self._nodes:
            host = self._starters[id].host
            self._screen.announce(Notice(f"no answer from {host} for {seconds:.0f} s"))

    def _on_signal(self, number: int) -> None:
        self._events.put_nowait(control.Signalled(number))

    def _on_node_ended(self, id: int, reason: str) -> None:
        self._events.put_nowait(control.NodeLost(id, reason))

    def _is_in_touch(self, id: int) -> bool:
        return self._coordinator.is_in_touch(id)

    def _conclude(self, outcome: JobResult) -> JobResult:
        self._channel.close()
        return outcome
