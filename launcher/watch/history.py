"""What an event log adds up to. This is pure logic."""

from collections import defaultdict
from dataclasses import dataclass, field

from shoal.launcher.watch.event_log import (
    End,
    Event,
    Fault,
    Generation,
    RankSample,
    Recovery,
    Sample,
    Snapshot,
    Start,
)


@dataclass
class Pause:
    """From a fault, or the start of a resize, until training goes on. Times are in seconds."""

    start: float
    causes: list[str] = field(default_factory=list)
    end: float | None = None
    recovery: Recovery | None = None

    @property
    def detect(self) -> float | None:
        if not (self.causes and self.recovery and self.end):
            return None
        return max(0, _left_at(self.recovery) - self.start)

    @property
    def lost_from(self) -> float:
        """Work since the last commit is done again."""
        recovery = self.recovery
        return (
            min(self.start, _left_at(recovery) - recovery.rolled_back) if recovery else self.start
        )


@dataclass
class RankTime:
    hosts: set[str] = field(default_factory=set)
    seconds: float = 0.0
    waiting: float = 0.0
    cpu: float = 0.0
    steps: float = 0.0
    peak_memory: int = 0

    def add(self, sample: RankSample, seconds: float) -> None:
        self.hosts.add(sample.host)
        self.seconds += seconds
        self.waiting += seconds * sample.waiting
        self.cpu += seconds * sample.cpu
        self.steps += seconds * sample.steps_per_second
        self.peak_memory = max(self.peak_memory, sample.memory_bytes)


class History:
    """A run that follows another in the same log counts as its resumption."""

    def __init__(self, events: list[Event]) -> None:
        self.start, self.end = events[0].time, events[-1].time
        self.command = next(each.command for each in reversed(events) if isinstance(each, Start))
        self.ending = events[-1] if isinstance(events[-1], End) else None
        self.snapshot = next((e for e in reversed(events) if isinstance(e, Snapshot)), None)
        self.sizes: list[tuple[float, float]] = []
        self.rates: list[tuple[float, float]] = []
        self.pauses: list[Pause] = []
        self.ranks: dict[int, RankTime] = defaultdict(RankTime)
        # By each run, if its log says.
        self.sent_bytes: dict[float, int] = {}
        self._last = self._last_sample = self._run_began = self.start
        self._open: Pause | None = None
        for event in events:
            self._take(event)
            self._last = event.time

    @property
    def goodput(self) -> float | None:
        """The share of the time since the first generation that was neither paused nor redone."""
        if not self.sizes or self.end <= self.sizes[0][0]:
            return None
        begun = covered = self.sizes[0][0]
        lost = 0.0
        for pause in self.pauses:
            end = pause.end or self.end
            lost, covered = lost + max(0, end - max(covered, pause.lost_from)), max(covered, end)
        return 1 - lost / (self.end - begun)

    def _take(self, event: Event) -> None:
        if isinstance(event, Start):
            self._run_began = event.time
        elif isinstance(event, Sample) and event.sent_bytes is not None:
            self.sent_bytes[self._run_began] = event.sent_bytes
        match event:
            case Start() if self.sizes:
                self.sizes.append((self._last, 0))
                self._pause(self._last).causes.append("the job was started again")
            case Fault() if self.sizes:
                where = "" if f"{event.host} " in event.reason else f"{event.host}: "
                start, last = event.time - event.silence, self.pauses[-1:]
                # The survivors may have gone on before a dead worker's exit status was known.
                is_late = last and last[0].recovery and start < last[0].recovery.time
                pause = last[0] if is_late and not self._open else self._pause(start)
                pause.start = min(pause.start, start)
                pause.causes.append(where + event.reason)
            case Generation():
                self.sizes.append((event.time, event.size))
                self._last_sample = event.time
                if self._open:  # A recovery may follow, and tell better.
                    self._open.end = event.time
            case Recovery():
                pause = self._open or self._pause(_left_at(event))
                pause.end, pause.recovery, self._open = event.time, event, None
                self.rates += [(pause.start, 0), (event.time, 0)]
            case Sample(ranks=[_, *_]):
                self._open = None if self._open and self._open.end else self._open
                self.rates.append(
                    (event.time, sum(r.steps_per_second for r in event.ranks) / len(event.ranks))
                )
                for rank in event.ranks:
                    self.ranks[rank.rank].add(rank, event.time - self._last_sample)
                self._last_sample = event.time

    def _pause(self, start: float) -> Pause:
        if self._open is None:
            self.pauses.append(Pause(start))
        self._open = self.pauses[-1]
        self._open.end = None
        return self._open


def _left_at(recovery: Recovery) -> float:
    return recovery.time - recovery.regroup - recovery.transfer - recovery.restore
