"""Decides when a job of fixed size starts, and how it ends.

This is a pure state machine: events and the time go in, and actions come out. It touches no socket,
process or clock, so any schedule of events can be replayed in a test.
"""

import logging
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.runtime.base.ranks import RankTable, describe_ranks
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.routes import NoRouteError, choose_addresses
from shoal.runtime.protocol import control
from shoal.runtime.protocol.control import (
    Exited,
    JobResult,
    Ready,
    RegisterDaemon,
    RegisterWorker,
    Stalled,
)
from shoal.runtime.protocol.stdio import Notice

# A rank that fails because a peer left may exit before that peer does. The peer gets this many
# seconds to exit too, so that its error is the one reported.
CULPRIT_WAIT = 5.0
# After the grace period, the seconds that a node gets to report that its workers are gone.
STOP_WAIT = 15.0

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Reported:
    node: int
    report: control.Report


@dataclass(frozen=True)
class NodeLost:
    node: int
    reason: str


@dataclass(frozen=True)
class Signalled:
    number: int


@dataclass(frozen=True)
class Tick:
    """Due at `Coordinator.deadline`."""


Event = Reported | NodeLost | Signalled | Tick


@dataclass(frozen=True)
class Send:
    node: int
    order: control.Order


# An JobResult is the last.
Action = Send | Notice | JobResult


class Coordinator:
    """An attempt at the job begins once every node has registered and reported that it is ready."""

    def __init__(
        self, table: RankTable, hosts: Sequence[str], settings: Settings, run_id: str, now: float
    ) -> None:
        self._table, self._size = table, table.size
        self._hosts = hosts
        self._settings = settings
        self._run_id = run_id
        self._start_deadline: float | None = now + settings.start_timeout
        self._registered: dict[int, RegisterDaemon] = {}
        self._unheard = set(range(len(hosts)))
        self._ready: dict[int, Ready] = {}
        self._lost: dict[int, str] = {}
        self._restarts = 0
        self._may_restart = True
        self._running: set[int] = set()
        self._generation = 0
        self._joined: set[int] = set()
        self._joining_since = 0.0
        self._join_warnings = 0
        # A failure that may only be the consequence of another, and how long to wait for that one.
        self._suspect: tuple[Exited, float] | None = None
        self._failure: JobResult | None = None
        self._stop_deadline: float | None = None
        self._ended = False

    @property
    def deadline(self) -> float | None:
        """When the next Tick is due."""
        if self._failure or self._ended:
            return None if self._ended else self._stop_deadline
        times = [self._start_deadline, self._next_join_warning(), self._join_limit()]
        times.append(self._suspect[1] if self._suspect else None)
        return min((time for time in times if time is not None), default=None)

    def is_in_touch(self, node: int) -> bool:
        """Whether orders can reach the node."""
        return node in self._registered and node not in self._lost

    def handle(self, event: Event, now: float) -> list[Action]:
        if self._ended:
            return []
        actions = self._react(event, now)
        if self._failure and self._stop_deadline is None:
            self._stop_deadline = now + self._settings.grace_period + STOP_WAIT
        if self._running or not (self._failure or self._start_deadline is None):
            return actions
        has_restarts = self._restarts < (self._settings.max_restarts or 0)
        if self._failure and self._may_restart and has_restarts:
            return actions + self._restart(self._failure, now)
        self._ended = True
        return [*actions, *self._to_all(control.Finish()), self._failure or JobResult(0)]

    def _react(self, event: Event, now: float) -> list[Action]:
        starting = self._start_deadline is not None
        match event:
            case Reported(node, RegisterDaemon() as register) if node in self._unheard:
                self._registered[node] = register
                self._unheard.remove(node)
                return self._prepare_when_all_are_heard()
            case Reported(node, Ready() as ready) if starting and node in self._registered:
                self._ready[node] = ready
                return self._start() if len(self._ready) == len(self._hosts) else []
            case Reported(_, RegisterWorker(rank)) if rank in self._running:
                return self._join(rank, now)
            case Reported(_, Exited() as exited) if exited.rank in self._running:
                return self._exit(exited, now)
            case Reported(_, Stalled(description) | control.Fatal(description)) if not starting:
                return self._fail(JobResult(1, description))
            case NodeLost(node, reason):
                return self._lose(node, f"{self._hosts[node]}: {reason}")
            case Signalled(number):
                return self._signal(number)
            case Tick():
                return self._write_off_silent_nodes(now) if self._failure else self._tick(now)
        return []

    def _prepare_when_all_are_heard(self) -> list[Action]:
        if self._unheard:
            return []
        if self._lost:
            return self._give_up_on_lost_nodes()
        self._ready.clear()
        return self._to_all(control.Prepare(self._contacts()))

    def _contacts(self) -> list[control.Contact]:
        return [each.contact for _, each in sorted(self._registered.items()) if each.contact]

    def _start(self) -> list[Action]:
        reach = [ready.reach for _, ready in sorted(self._ready.items())]
        try:
            addresses = choose_addresses(self._hosts, self._contacts(), reach)
        except NoRouteError as error:
            return self._give_up(str(error))
        self._start_deadline = None
        self._running = set(range(self._size))
        start = control.Start(
            self._table, addresses, self._ready[0].free_port, self._run_id, self._restarts
        )
        places = ", ".join(map("{} at {}".format, self._hosts, addresses))
        return [Notice(f"starting on {places}", logging.INFO), *self._to_all(start)]

    def _restart(self, failure: JobResult, now: float) -> list[Action]:
        self._restarts += 1
        self._failure, self._start_deadline = None, now + self._settings.start_timeout
        self._stop_deadline = None
        self._joined.clear()
        notice = f"{failure.reason}; restart {self._restarts} of {self._settings.max_restarts}"
        return [Notice(notice), *self._prepare_when_all_are_heard()]

    def _lose(self, node: int, reason: str) -> list[Action]:
        self._lost[node] = reason
        self._unheard.discard(node)
        self._running -= set(self._table.nodes[node])
        # Other hosts may be about to fail too, and the user should hear of them all in one go.
        return [Notice(reason)] if self._unheard else self._give_up_on_lost_nodes()

    def _give_up_on_lost_nodes(self) -> list[Action]:
        return self._give_up("\n".join(reason for _, reason in sorted(self._lost.items())))

    def _give_up(self, reason: str) -> list[Action]:
        self._may_restart = False
        return self._fail(JobResult(1, reason))

    def _join(self, rank: int, now: float) -> list[Action]:
        if not self._joined:
            self._joining_since, self._join_warnings = now, 0
        self._joined.add(rank)
        if len(self._joined) < self._size:
            return self._refuse_hopeless_joins()
        self._joined.clear()
        self._generation += 1
        return self._to_all(control.Generation(self._generation, self._table))

    def _refuse_hopeless_joins(self) -> list[Action]:
        # After a failure the workers are being stopped, and more errors would only be noise.
        if not self._joined or len(self._running) == self._size or self._failure:
            return []
        gone = set(range(self._size)) - self._running
        reason = f"init() waits for every rank, but {describe_ranks(gone)} already exited"
        waiting, self._joined = sorted(self._joined), set()
        return [Send(self._table.node_of(rank), control.Refusal(rank, reason)) for rank in waiting]

    def _exit(self, exited: Exited, now: float) -> list[Action]:
        self._running.remove(exited.rank)
        self._joined.discard(exited.rank)
        if self._suspect:
            suspect, _ = self._suspect
            if exited.rank != suspect.culprit:
                return []
            return self._fail(self._outcome_of(exited if exited.status else suspect))
        if exited.status == 0:
            return self._refuse_hopeless_joins()
        if exited.culprit in self._running and not self._failure:
            self._suspect = (exited, now + CULPRIT_WAIT)
            return []
        return self._fail(self._outcome_of(exited))

    def _signal(self, number: int) -> list[Action]:
        self._may_restart = False
        if self._failure:
            # Only the user's own impatience cuts the grace period short.
            return self._to_all(control.Stop(signal.SIGKILL)) if number == signal.SIGINT else []
        outcome = JobResult(128 + number, f"stopped by {control.signal_name(number)}")
        return self._fail(outcome, number if number in STOP_SIGNALS else signal.SIGTERM)

    def _tick(self, now: float) -> list[Action]:
        if self._suspect and now >= self._suspect[1]:
            return self._fail(self._outcome_of(self._suspect[0]))
        if self._start_deadline is not None and now >= self._start_deadline:
            late = self._unheard or self._registered.keys() - self._ready.keys()
            for node in late:
                self._lost[node] = (
                    f"{self._hosts[node]}: its daemon did not start within "
                    f"{self._settings.start_timeout:g} s"
                )
            self._unheard = set()
            return self._give_up_on_lost_nodes()
        missing = describe_ranks(self._running - self._joined)
        stall = f"init() has waited {now - self._joining_since:.0f} s for {missing}"
        if (limit := self._join_limit()) is not None and now >= limit:
            return self._fail(JobResult(1, stall))
        if (warning := self._next_join_warning()) is not None and now >= warning:
            self._join_warnings += 1
            return [Notice(stall)]
        return []

    def _write_off_silent_nodes(self, now: float) -> list[Action]:
        if self._stop_deadline is None or now < self._stop_deadline:
            return []
        silent = sorted({self._table.node_of(rank) for rank in self._running})
        self._lost |= dict.fromkeys(silent, "silent")
        self._running.clear()
        self._may_restart = False
        return [Notice(f"{self._hosts[node]} has not confirmed that it stopped") for node in silent]

    def _next_join_warning(self) -> float | None:
        wait = self._settings.stall_warning * (self._join_warnings + 1)
        return self._joining_since + wait if self._joined and wait else None

    def _join_limit(self) -> float | None:
        wait = self._settings.stall_limit
        return self._joining_since + wait if self._joined and wait else None

    def _fail(self, outcome: JobResult, stop_signal: int = signal.SIGTERM) -> list[Action]:
        self._suspect = None
        if self._failure:
            return []
        self._failure = outcome
        return self._to_all(control.Stop(stop_signal))

    def _to_all(self, order: control.Order) -> list[Action]:
        return [Send(node, order) for node in self._registered]

    def _outcome_of(self, exited: Exited) -> JobResult:
        status, how = control.describe_exit(exited.status)
        host = self._hosts[self._table.node_of(exited.rank)]
        where = f" on {host}" if len(self._hosts) > 1 else ""
        reason = f"rank {exited.rank} failed first{where}: it {how}"
        return JobResult(status, reason, exited.last_words)
