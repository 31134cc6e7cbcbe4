"""One node of a job whose launcher also runs the coordinator, as torchrun's master does."""

import asyncio
import dataclasses
import signal
import time
from collections.abc import Callable

import zmq

from shoal.launcher.jobs.joined import JoinedJob, Ticket
from shoal.launcher.jobs.spec import JobSpec
from shoal.launcher.jobs.steering import Steering
from shoal.runtime.base.machine import allow_descriptors
from shoal.runtime.membership.events import Limits
from shoal.runtime.membership.fixed_coordinator import STOP_WAIT, Signalled
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.elastic import UNFINISHED
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.transport.beacon import LOOPBACK

_POLL_SECONDS = 0.02
_LAST_WORDS_MS = 500


class HostingJob(JoinedJob):
    """Unless it `must_host`, it leaves that to whichever launcher has taken the port."""

    def __init__(
        self, spec: JobSpec, ticket: Ticket, limits: Limits, must_host: bool, has_secret: bool
    ) -> None:
        super().__init__(spec, ticket)
        self._limits, self._must_host, self._has_secret = limits, must_host, has_secret
        self._steering: Steering | None = None

    async def _supervise(self) -> JobResult:
        spec, ticket, announce = self._spec, self._ticket, self._screen.announce
        (_, secret_key), (nodes_key, _) = ticket.keys
        steering = Steering(self._limits, spec.settings, int(time.time()), announce, spec.watch)
        try:
            steering.channel.listen(
                secret_key, nodes_key, spec.settings.is_on_loopback, ticket.port
            )
        except zmq.ZMQError as error:
            steering.channel.close()
            if self._must_host or error.errno != zmq.EADDRINUSE:
                return JobResult(1, f"cannot listen on port {ticket.port}: {error.strerror}")
            return await super()._supervise()
        if not self._has_secret:
            text = (
                f"whoever can reach port {ticket.port} can join this job; --key-file prevents that"
            )
            announce(Notice(text))
        allow_descriptors(0, self._limits.most_nodes or 0)
        # A scheduler may not have published this node's name yet.
        self._steering, self._ticket = steering, dataclasses.replace(ticket, host=LOOPBACK)
        self._in_background(steering.run())
        outcome = await super()._supervise()
        if outcome.status == UNFINISHED and not (self._stop or steering.outcome.done()):
            announce(Notice(f"{outcome.reason}; its launcher goes on coordinating the others"))
            await _until(lambda: self._stop or steering.outcome.done())
            outcome = self._stop or steering.outcome.result()
        await self._see_the_others_off(steering)
        return outcome

    async def _see_the_others_off(self, steering: Steering) -> None:
        """They must hear how the job has ended, or how it goes on without this node."""
        coordinator, settings = steering.coordinator, self._spec.settings

        def is_settled() -> bool:
            is_leaving = (n.is_leaving or n.id == self._id for n in coordinator.nodes.values())
            is_busy = coordinator.is_ending or coordinator.is_changing() or any(is_leaving)
            return bool(coordinator.outcome) or not (coordinator.nodes and is_busy)

        await _until(is_settled, settings.grace_period + STOP_WAIT)
        if coordinator.outcome:
            await _until(lambda: not coordinator.nodes, settings.heartbeat_timeout)

    def _on_signal(self, number: int) -> None:
        if self._steering and number == signal.SIGINT and not self._stop:
            self._steering.post(Signalled(number))
            return
        if self._steering and not self._stop:
            self._in_background(self._end_once_all_are_stopping(self._steering))
        super()._on_signal(number)

    async def _end_once_all_are_stopping(self, steering: Steering) -> None:
        """The last node would otherwise wait for a successor, whom nobody would coordinate."""
        nodes = steering.coordinator.nodes.values()
        await _until(lambda: all(node.is_leaving for node in nodes))
        steering.post(Signalled(signal.SIGTERM))

    def _conclude(self, outcome: JobResult) -> JobResult:
        if self._steering:
            self._steering.channel.close(_LAST_WORDS_MS)
        return super()._conclude(outcome)


async def _until(condition: Callable[[], object], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
