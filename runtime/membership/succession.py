"""When a new generation may follow the last, so that two never train at once.

A generation's collectives need all its members, so one member's word that it has ended is proof.
Without that, the coordinator waits until the lost members' *leases* have run out: a node stops by
itself when it has not heard from the coordinator for that long.

A coordinator that has restarted may not have heard of the newest generation. So it goes on only
with a majority of the newest one that it knows. That is safe unless a later generation left such
a majority out. One that does gets a short lease, which a restarted coordinator waits out.
If it hears of no generation at all, yet the job has begun, it waits out the long lease.
"""

from dataclasses import dataclass

from shoal.runtime.protocol.elastic import Formation, Status

# Generation numbers start with the coordinator's incarnation.
_COUNTER_BITS = 24
# In heartbeat timeouts.
SHORT_LEASE = 2


@dataclass
class _Doubt:
    """Nodes that could outvote the present generation if `needed` of them met."""

    nodes: set[int]
    needed: int
    until: float


class Succession:
    def __init__(
        self,
        incarnation: int,
        has_begun: bool,
        heartbeat_timeout: float,
        long_lease: float | None,
        now: float,
    ) -> None:
        """A coordinator that cannot be restarted has incarnation 0."""
        self._incarnation = incarnation
        self._has_begun = has_begun
        self._timeout = heartbeat_timeout
        self._long_lease = long_lease
        self._born = self._last_arrival = now
        self._doubts: list[_Doubt] = []
        self._fenced_at = now
        # Members that have exited or will not come back, and those that have reported.
        self._excused: set[int] = set()
        self._heard: set[int] = set()
        self._members: set[int] = set()
        self.formation = Formation(0, [])
        self.has_ended = True

    @property
    def is_inherited(self) -> bool:
        return bool(self.formation.members) and not self.formation.seats

    def includes(self, node: int) -> bool:
        return node in self._members

    def has_short_lease(self, now: float) -> bool:
        self._doubts = [d for d in self._doubts if now < d.until and len(d.nodes) >= d.needed]
        return bool(self._doubts)

    def lease(self, now: float) -> float | None:
        return SHORT_LEASE * self._timeout if self.has_short_lease(now) else self._long_lease

    def hear(self, node: int, status: Status, now: float) -> None:
        if status.generation > self.formation.number and status.members:
            self._follow(Formation(status.generation, status.members))
            self._doubts = [_Doubt(set(), 0, self._doubt_limit(now))] * status.has_short_lease
        if status.generation != self.formation.number:
            return
        for doubt in self._doubts:
            doubt.nodes.discard(node)
        if node in self._members:
            self._last_arrival = self._last_arrival if node in self._heard else now
            self._heard.add(node)
            if status.is_leaving:
                self._excused.add(node)
            self.has_ended |= not any(worker.phase == "member" for worker in status.workers)

    def lose(self, node: int, heard: float, has_exited: bool) -> None:
        if node not in self._members:
            return
        if has_exited:
            self.has_ended = True
            self._excused |= self._heard & {node}
        elif self._long_lease is not None:
            self._fenced_at = max(self._fenced_at, heard + self._long_lease + self._timeout)

    def has_quorum(self, present: set[int], now: float) -> bool:
        """`present` are the nodes in touch."""
        if not self._incarnation or self.formation.seats:
            return True
        if self._has_begun and not self._members:
            return now >= self._doubt_limit(self._born)
        if self._members <= present | self._excused:
            # Nodes that know more may be about to report.
            return now >= self._born + self._timeout / 2
        voters = self._members - self._excused
        # When a partition heals, the nodes come back one by one.
        waited = (
            now >= max(self._born + SHORT_LEASE * self._timeout, self._last_arrival) + self._timeout
        )
        return waited and 2 * len(voters & present) > len(voters)

    def is_fenced(self, now: float) -> bool:
        """Whether the last generation cannot be training any more."""
        return self.has_ended or now >= self._fenced_at

    def next_number(self) -> int:
        floor = first_number(self._incarnation)
        if self.is_inherited:
            floor = max(floor, ((self.formation.number >> _COUNTER_BITS) + 1) << _COUNTER_BITS)
        return max(floor, self.formation.number) + 1

    def begin(self, formation: Formation, now: float) -> None:
        voters = self._members - self._excused
        if self._incarnation:
            left_out = voters - set(formation.members)
            self._doubts.append(_Doubt(left_out, len(voters) // 2 + 1, self._doubt_limit(now)))
        self._follow(formation)

    def _follow(self, formation: Formation) -> None:
        self.formation, self.has_ended = formation, False
        self._members, self._excused, self._heard = set(formation.members), set(), set()

    def _doubt_limit(self, now: float) -> float:
        return now + (self._long_lease or 0) + self._timeout


def first_number(incarnation: int) -> int:
    return incarnation << _COUNTER_BITS


def describe_generation(number: int) -> str:
    incarnation, counter = divmod(number, 1 << _COUNTER_BITS)
    return f"{incarnation}.{counter}" if incarnation else str(counter)
