"""One node of a job whose coordinator runs elsewhere, as with `launch --join`."""

import asyncio
import contextlib
import secrets
import signal
import socket
from dataclasses import dataclass

from shoal.launcher.hosts.starters import here
from shoal.launcher.jobs import legacy
from shoal.launcher.jobs.job import Job
from shoal.launcher.jobs.spec import JobSpec
from shoal.runtime.protocol import control, stdio
from shoal.runtime.protocol.control import Bootstrap, Contact, Credentials, JobResult
from shoal.runtime.protocol.elastic import UNFINISHED, Farewell, Release
from shoal.runtime.transport.channel import DaemonChannel
from shoal.runtime.transport.sockets import Keys

_FAREWELL_MS = 500


@dataclass(frozen=True)
class Ticket:
    """Where the coordinator is, and what this node brings."""

    host: str
    port: int
    # The coordinator's, and the nodes'.
    keys: tuple[Keys, Keys]
    slots: int
    node_rank: int = 0

    @property
    def credentials(self) -> Credentials:
        (public_key, _), own = self.keys
        return Credentials(Contact([self.host], 0, b"", self.port, public_key, ""), *own)


class JoinedJob(Job):
    def __init__(self, spec: JobSpec, ticket: Ticket) -> None:
        super().__init__(spec)
        self._ticket = ticket
        # Of its latest daemon.
        self._id: int | None = None
        self._ended: asyncio.Queue[str] = asyncio.Queue()
        self._outcome: JobResult | None = None
        self._stop: JobResult | None = None

    async def _supervise(self) -> JobResult:
        settings = self._spec.settings
        while not self._stop:
            self._id = id = secrets.randbits(48)
            self._outcome = None
            bootstrap = Bootstrap(
                id,
                0,
                settings,
                settings.is_on_loopback,
                credentials=self._ticket.credentials,
                capacity=self._ticket.slots,
                node_rank=self._ticket.node_rank,
            )
            await self._start_node(here(socket.gethostname()), bootstrap)
            if id not in self._nodes:
                return JobResult(1, f"{socket.gethostname()}: {self._ended.get_nowait()}")
            relay = self._nodes[id][1]
            if self._stop:
                self._nodes[id][0].abandon()
            reason = await self._ended.get()
            await self._say_farewell(id, reason if self._stop is None else self._stop.reason)
            await asyncio.wait([relay], timeout=settings.grace_period if self._stop else None)
            outcome = self._outcome or self._stop or JobResult(1, reason)
            if self._stop and outcome.status == 1:  # The job could not go on without this node.
                return JobResult(self._stop.status, outcome.reason, outcome.last_words)
            if not outcome.is_eviction:
                return outcome
            self._screen.announce(stdio.Notice(f"{outcome.reason}; joining again"))
        return self._stop

    async def _say_farewell(self, id: int, reason: str) -> None:
        """It spares the others the heartbeat timeout, and proves that this node trains no more."""
        channel = DaemonChannel[Release](Release, id)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(channel.connect(self._ticket.credentials), _FAREWELL_MS / 1000)
            channel.send(Farewell(reason))
            await asyncio.sleep(0)
        await asyncio.to_thread(channel.close, _FAREWELL_MS)

    async def _show(self, id: int, received: list[stdio.Display]) -> None:
        self._outcome = next(
            (each for each in received if isinstance(each, JobResult)), self._outcome
        )
        await super()._show(id, received)

    def _on_signal(self, number: int) -> None:
        status = UNFINISHED if number == signal.SIGTERM else 128 + number
        self._stop = self._stop or JobResult(status, f"stopped by {control.signal_name(number)}")
        # Every way to stop it drains the node, so that the others lose nothing.
        for node, _ in self._nodes.values():
            node.signal(signal.SIGTERM)

    def _conclude(self, outcome: JobResult) -> JobResult:
        """Only the node that writes the snapshots knows how far they have come."""
        own = [each for each in self._legacies[-1:] if each.is_in_charge or each.problem]
        return legacy.with_legacy(outcome, own, own[0].saved if own else None)

    def _on_node_ended(self, id: int, reason: str) -> None:
        self._ended.put_nowait(reason)
