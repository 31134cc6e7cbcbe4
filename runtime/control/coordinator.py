"""Decides who is in the job and how it ends.

This is a pure state machine: events and the time go in, and actions come out. It touches no socket,
process or clock, so any schedule of events can be replayed in a test.
"""

import signal
from dataclasses import dataclass

from shoal.runtime.control import messages
from shoal.runtime.control.messages import Exited, Joined, Notice, Register, Settings, Stalled
from shoal.runtime.control.ranks import RankTable, describe_ranks

# A rank that fails because a peer left may exit before that peer does. The peer gets this many
# seconds to exit too, so that its error is the one reported.
CULPRIT_WAIT = 5.0

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Reported:
    node: int
    report: messages.Report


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
    order: messages.Order


@dataclass(frozen=True)
class Outcome:
    """The last action. `reason` is empty on success."""

    status: int
    reason: str = ""
    last_words: bytes = b""


Action = Send | Notice | Outcome


class Coordinator:
    def __init__(self, table: RankTable, settings: Settings, now: float) -> None:
        self._table = table
        self._settings = settings
        self._start_deadline: float | None = now + settings.start_timeout
        self._free_ports: dict[int, int] = {}
        self._running: set[int] = set()
        self._generation = 0
        self._joined: set[int] = set()
        self._joining_since = 0.0
        self._join_warnings = 0
        # A failure that may only be the consequence of another, and how long to wait for that one.
        self._suspect: tuple[Exited, float] | None = None
        self._failure: Outcome | None = None
        self._ended = False

    @property
    def deadline(self) -> float | None:
        """When the next Tick is due."""
        if self._failure or self._ended:
            return None
        times = [self._start_deadline, self._next_join_warning(), self._join_limit()]
        times.append(self._suspect[1] if self._suspect else None)
        return min((time for time in times if time is not None), default=None)

    def has_registered(self, node: int) -> bool:
        """Whether orders can reach the node."""
        return node in self._free_ports

    def handle(self, event: Event, now: float) -> list[Action]:
        if self._ended:
            return []
        actions = self._react(event, now)
        if not self._running and (self._failure or self._start_deadline is None):
            self._ended = True
            actions += [*self._to_all(messages.Finish()), self._failure or Outcome(0)]
        return actions

    def _react(self, event: Event, now: float) -> list[Action]:
        match event:
            case Reported(node, Register(free_port)) if node in range(len(self._table.nodes)):
                return self._register(node, free_port)
            case Reported(_, Joined(rank)) if rank in self._running:
                return self._join(rank, now)
            case Reported(_, Exited() as exited) if exited.rank in self._running:
                return self._exit(exited, now)
            case Reported(_, Stalled(description)):
                return self._fail(Outcome(1, description))
            case NodeLost(node, reason):
                self._running -= set(self._table.nodes[node])
                return self._fail(Outcome(1, reason))
            case Signalled(number):
                return self._signal(number)
            case Tick() if not self._failure:
                return self._tick(now)
        return []

    def _register(self, node: int, free_port: int) -> list[Action]:
        self._free_ports[node] = free_port
        if self._start_deadline is None or len(self._free_ports) < len(self._table.nodes):
            return []
        self._start_deadline = None
        self._running = set(range(self._table.size))
        return self._to_all(messages.Start(self._table, "127.0.0.1", self._free_ports[0]))

    def _join(self, rank: int, now: float) -> list[Action]:
        if not self._joined:
            self._joining_since, self._join_warnings = now, 0
        self._joined.add(rank)
        if len(self._joined) < self._table.size:
            return self._refuse_hopeless_joins()
        self._joined.clear()
        self._generation += 1
        return self._to_all(messages.Generation(self._generation, self._table))

    def _refuse_hopeless_joins(self) -> list[Action]:
        # After a failure the workers are being stopped, and more errors would only be noise.
        if len(self._running) == self._table.size or self._failure:
            return []
        gone = set(range(self._table.size)) - self._running
        reason = f"init() waits for every rank, but {describe_ranks(gone)} already exited"
        waiting, self._joined = sorted(self._joined), set()
        return [Send(self._table.node_of(rank), messages.Refusal(rank, reason)) for rank in waiting]

    def _exit(self, exited: Exited, now: float) -> list[Action]:
        self._running.remove(exited.rank)
        self._joined.discard(exited.rank)
        if self._suspect:
            suspect, _ = self._suspect
            if exited.rank != suspect.culprit:
                return []
            return self._fail(_outcome_of(exited if exited.status else suspect))
        if exited.status == 0:
            return self._refuse_hopeless_joins()
        if exited.culprit in self._running and not self._failure:
            self._suspect = (exited, now + CULPRIT_WAIT)
            return []
        return self._fail(_outcome_of(exited))

    def _signal(self, number: int) -> list[Action]:
        if number in FORWARDED_SIGNALS:
            return self._to_all(messages.Signal(number))
        if self._failure:
            # Only the user's own impatience cuts the grace period short.
            return self._to_all(messages.Stop(signal.SIGKILL)) if number == signal.SIGINT else []
        outcome = Outcome(128 + number, f"stopped by {_signal_name(number)}")
        return self._fail(outcome, number if number in STOP_SIGNALS else signal.SIGTERM)

    def _tick(self, now: float) -> list[Action]:
        if self._suspect and now >= self._suspect[1]:
            return self._fail(_outcome_of(self._suspect[0]))
        if self._start_deadline is not None and now >= self._start_deadline:
            reason = f"the daemon did not start within {self._settings.start_timeout:g} s"
            return self._fail(Outcome(1, reason))
        missing = describe_ranks(self._running - self._joined)
        stall = f"init() has waited {now - self._joining_since:.0f} s for {missing}"
        if (limit := self._join_limit()) is not None and now >= limit:
            return self._fail(Outcome(1, stall))
        if (warning := self._next_join_warning()) is not None and now >= warning:
            self._join_warnings += 1
            return [Notice(stall)]
        return []

    def _next_join_warning(self) -> float | None:
        wait = self._settings.stall_warning * (self._join_warnings + 1)
        return self._joining_since + wait if self._joined and wait else None

    def _join_limit(self) -> float | None:
        wait = self._settings.stall_limit
        return self._joining_since + wait if self._joined and wait else None

    def _fail(self, outcome: Outcome, stop_signal: int = signal.SIGTERM) -> list[Action]:
        self._suspect = None
        if self._failure:
            return []
        self._failure = outcome
        return self._to_all(messages.Stop(stop_signal))

    def _to_all(self, order: messages.Order) -> list[Action]:
        return [Send(node, order) for node in self._free_ports]


def _outcome_of(exited: Exited) -> Outcome:
    if exited.status < 0:
        status, how = 128 - exited.status, f"was killed by {_signal_name(-exited.status)}"
    else:
        status, how = exited.status, f"exited with status {exited.status}"
    return Outcome(status, f"rank {exited.rank} failed first: it {how}", exited.last_words)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
