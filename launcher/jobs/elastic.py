"""Runs an elastic job whose daemons the launcher starts, on the hosts that are listed."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from shoal.launcher.hosts.discovery import discover
from shoal.launcher.hosts.host_pool import HostPool
from shoal.launcher.hosts.lists import Host
from shoal.launcher.hosts.starters import Starter
from shoal.launcher.jobs import legacy
from shoal.launcher.jobs.job import Job
from shoal.launcher.jobs.spec import JobSpec
from shoal.launcher.jobs.steering import Steering
from shoal.runtime import _core
from shoal.runtime.membership import events
from shoal.runtime.membership.fixed_coordinator import Signalled
from shoal.runtime.protocol.control import Bootstrap, Credentials, JobResult
from shoal.runtime.protocol.stdio import Notice

_DISCOVERY_PAUSE = 1.0
_POOL_PERIOD = 0.1


@dataclass(frozen=True)
class HostSpec:
    listed: list[tuple[Host, int]]
    discovery_script: str | None
    slots_per_host: int
    cooldown: tuple[float, float]
    starters_for: Callable[[list[Host]], list[Starter]]


class ElasticJob(Job):
    def __init__(self, spec: JobSpec, limits: events.Limits, hosts: HostSpec) -> None:
        super().__init__(spec)
        self._limits = limits
        self._hosts = hosts
        self._pool = HostPool(hosts.cooldown)
        self._steering = Steering(limits, spec.settings, 0, self._screen.announce, spec.watch)
        self._steering.on_eviction = self._cut_off
        self._steering.on_drain_command = self._pool.bar
        self._remote: set[int] = set()
        self._start_failures: dict[str, str] = {}

    async def _supervise(self) -> JobResult:
        credentials = await self._steering.channel.open(self._limits.is_one_machine)
        self._in_background(self._steering.run())
        self._pool.relist(self._hosts.listed)
        chores = [self._in_background(self._start_due_hosts(credentials))]
        if self._hosts.discovery_script:
            chores.append(self._in_background(self._discover(self._hosts.discovery_script)))
        outcome = await self._steering.outcome
        for chore in chores:
            chore.cancel()
        return outcome

    async def _start_due_hosts(self, credentials: Credentials) -> None:
        settings, loopback = self._spec.settings, self._limits.is_one_machine
        while True:
            due = (
                []
                if self._steering.coordinator.is_ending
                else self._pool.take_due(self._loop.time())
            )
            for id, host, slots in due:
                self._steering.post(events.Expected(id, host.name, slots))
            hosts = [host for _, host, _ in due]
            starters = await asyncio.to_thread(self._hosts.starters_for, hosts) if due else []
            for (id, _, slots), starter in zip(due, starters, strict=True):
                self._remote |= {id} if starter.is_remote else set()
                bootstrap = Bootstrap(
                    id, 0, settings, loopback, credentials=credentials, capacity=slots
                )
                await self._start_node(starter, bootstrap)
                self._loop.call_later(settings.start_timeout, self._check_start, id)
            await asyncio.sleep(_POOL_PERIOD)

    async def _discover(self, script: str) -> None:
        last_problem, has_worked = "", False
        while True:
            try:
                found = await discover(script, self._spec.settings.start_timeout)
            except ValueError as error:
                if not has_worked:
                    self._steering.post(events.Abandon(str(error)))
                    return
                if str(error) != last_problem:
                    self._screen.announce(Notice(f"{error}; the hosts stay as they were"))
                last_problem = str(error)
            else:
                last_problem, has_worked = "", True
                self._relist(found)
            await asyncio.sleep(_DISCOVERY_PAUSE)

    def _relist(self, found: list[Host]) -> None:
        default = self._hosts.slots_per_host
        counts = [default if host.slots is None else host.slots for host in found]
        changed, delisted = self._pool.relist(
            [(h, min(n, _core.MAX_LOCAL_RANKS)) for h, n in zip(found, counts, strict=True) if n]
        )
        for each in changed:
            self._steering.post(events.Expected(*each))
        for id in delisted:
            self._steering.post(events.Drain(id))

    def _check_start(self, id: int) -> None:
        node = self._steering.coordinator.nodes.get(id)
        if node and not node.status:
            limit = self._spec.settings.start_timeout
            self._on_node_ended(id, f"its daemon did not start within {limit:g} s")

    def _on_node_ended(self, id: int, reason: str) -> None:
        coordinator = self._steering.coordinator
        self._pool.note_end(id, self._loop.time())
        if self._may_outlive_its_ssh(id):
            host = coordinator.nodes[id].host
            text = f"{host}: {reason}\nIts output is cut off, so {host} drains and starts again"
            self._screen.announce(Notice(text))
            self._steering.post(events.Drain(id))
            return
        self._steering.post(events.Lost(id, reason, has_exited=id not in self._remote))
        if (
            self._limits.is_open
            or id not in coordinator.nodes
            or not coordinator.has_yet_to_start(id)
        ):
            return
        host = coordinator.nodes[id].host
        self._start_failures[host] = f"{host}: {reason}"
        if self._pool.unfailing_slots < self._limits.minimum:
            self._steering.post(events.Abandon("\n".join(self._start_failures.values())))

    def _may_outlive_its_ssh(self, id: int) -> bool:
        coordinator = self._steering.coordinator
        record = coordinator.nodes.get(id)
        is_known = record and record.status and coordinator.has_started
        return bool(is_known and id in self._nodes and self._nodes[id][0].has_lost_connection)

    def _cut_off(self, id: int) -> None:
        if id in self._nodes:
            self._nodes[id][0].cut_off()

    def _on_signal(self, number: int) -> None:
        self._steering.post(Signalled(number))

    def _is_in_touch(self, id: int) -> bool:
        node = self._steering.coordinator.nodes.get(id)
        return node is None or node.status is not None

    def _conclude(self, outcome: JobResult) -> JobResult:
        self._steering.channel.close()
        observatory = self._steering.observatory
        for each in self._legacies:
            observatory.note_snapshot(each.saved)
        outcome = legacy.with_legacy(outcome, self._legacies, observatory.snapshot)
        observatory.record("end", status=outcome.status, reason=outcome.reason)
        return outcome
