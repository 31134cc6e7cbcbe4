"""Runs an elastic job as torchrun would, for as long as no worker has entered `elastic.run`.

Nothing tells such a script from one that will never enter it. So the workers start together, in an
*attempt*, each with its final rank. After any change they all stop, and start the next attempt.
"""

from collections import Counter
from dataclasses import dataclass

import msgspec

from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.absence import name_hosts
from shoal.runtime.membership.allowance import Allowance, Failure
from shoal.runtime.membership.events import Limits
from shoal.runtime.membership.fixed_coordinator import CULPRIT_WAIT
from shoal.runtime.membership.node_table import NodeRecord
from shoal.runtime.membership.succession import first_number
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.elastic import Attempt

# Nodes that are to take part, in the order of their ranks, with their numbers of workers.
Cast = list[tuple[NodeRecord, int]]


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Waiting:
    what: str


@dataclass(frozen=True)
class Begun:
    # Why, unless it is the first.
    notice: str


# A JobResult ends the job.
Verdict = Running | Waiting | Begun | JobResult


class Attempts:
    """Gives the nodes their slots, which stay as they are during an attempt."""

    def __init__(
        self, nodes: dict[int, NodeRecord], limits: Limits, settings: Settings, incarnation: int
    ) -> None:
        self._nodes, self._limits = nodes, limits
        self._timeout = settings.heartbeat_timeout
        self._allowance = Allowance(settings.max_restarts)
        self._number = first_number(incarnation)
        self._may_inherit = bool(incarnation)
        # What a node without a part is told, and the part of each of the others.
        self._idle = Attempt(run_id=settings.run_id, max_restarts=self._allowance.most)
        self._parts: dict[int, Attempt] = {}
        self._size = 0
        self._began_at = self._last_arrival = 0.0
        self._suspect_since: float | None = None
        self._failure: Failure | None = None
        # Why the attempt is being stopped, or why the last one was.
        self._reason = ""
        self.is_stopping = self.has_begun = False
        # Whether every node of an earlier coordinator's attempt has reported, and how many of each
        # one's ranks have. A new node may have begun another attempt before they did.
        self.has_inherited_all = False
        self._reported: Counter[int] = Counter()

    @property
    def size(self) -> int:
        """Of the attempt that is running, or else 0."""
        return 0 if self.is_stopping else self._size

    @property
    def has_finisher(self) -> bool:
        workers = (worker for node in self._at_work() for worker in node.workers)
        return not self.is_stopping and any(worker.phase == "done" for worker in workers)

    def order_for(self, node: NodeRecord) -> Attempt:
        return self._idle if self.is_stopping else self._parts.get(node.id, self._idle)

    def welcome(self, node: NodeRecord, part: Attempt, now: float) -> None:
        """A node has reported for the first time, perhaps from the last coordinator's attempt."""
        self._last_arrival, node.slots = now, {}
        if part.number and self._may_inherit:
            self._may_inherit, self.has_begun = False, True
            self._number, self._size, self._began_at = part.number, part.size, now
            self._allowance.used = part.restarts
        if part.number and part.number == self._number and self.size:
            self._parts[node.id] = part
            node.slots = dict(enumerate(part.ranks))
        if part.number:
            self._reported[part.number] += part.local_size
            self.has_inherited_all |= self._reported[part.number] >= part.size

    def lose(self, node: NodeRecord, outcome: JobResult) -> None:
        if not (part := self._parts.get(node.id)):
            return
        if node.is_leaving:
            self._stop_for_drain(node)
        elif self._is_done(node):
            self._size -= part.local_size
        else:
            # The others' errors, which may have come first, follow from this.
            reason = f"{node.host} was lost"
            self._fail(Failure(JobResult(outcome.status, outcome.reason), node.id, True), reason)
        del self._parts[node.id]

    def review(self, needed: int, target: int | None, now: float) -> Verdict:
        """`needed` and `target` are the fewest ranks to begin with, and the most."""
        if self._size or self._parts:
            self._look_for_failures(now)
        if self.size:
            if self._has_finished():
                return JobResult(0)
            self._look_for_changes(target, now)
        if self.is_stopping:
            if busy := self._at_work():
                return Waiting(f"the workers on {name_hosts(busy)} to stop")
            if outcome := self._conclude(now):
                return outcome
        return Running() if self._size else self._begin_if_possible(needed, target, now)

    def _at_work(self) -> list[NodeRecord]:
        """Those that have started their part, and have not stopped it."""
        nodes = map(self._nodes.__getitem__, self._parts)
        return [node for node in nodes if node.status and node.status.attempt.number]

    def _is_done(self, node: NodeRecord) -> bool:
        is_current = node.status and node.status.attempt.number == self._number
        return bool(is_current) and all(worker.phase == "done" for worker in node.workers)

    def _has_finished(self) -> bool:
        nodes = [self._nodes[id] for id in self._parts]
        # A script may well exit with 0 on the SIGTERM that also drains its node.
        return self._is_whole() and all(self._is_done(n) and not n.is_leaving for n in nodes)

    def _is_whole(self) -> bool:
        return sum(part.local_size for part in self._parts.values()) >= self._size

    def _look_for_failures(self, now: float) -> None:
        failed = [
            (node, status.failure, status.is_failure_secondary)
            for node in self._at_work()
            if (status := node.status) and status.failure
            if status.attempt.number == self._number and not node.is_leaving
        ]
        if not failed:
            return
        node, outcome, is_secondary = min(failed, key=lambda each: (each[2], each[1].status <= 128))
        if is_secondary and not self.has_finisher:
            self._suspect_since = self._suspect_since or now
            if now < self._suspect_since + CULPRIT_WAIT:
                return
        if not self.is_stopping:
            self._fail(Failure(outcome, node.id), outcome.reason)

    def _look_for_changes(self, target: int | None, now: float) -> None:
        nodes = [self._nodes[id] for id in self._parts]
        if leaver := next((node for node in nodes if node.is_leaving), None):
            self._stop_for_drain(leaver)
        elif not self._is_whole():
            if now >= self._began_at + self._timeout:
                self._stop("a node was lost while the coordinator was away")
        elif not (self.has_finisher or self._suspect_since):
            cast = self._cast(target, only_ready=True)
            size = sum(count for _, count in cast)
            must_shrink = any(self._parts[n.id].local_size > n.capacity for n in nodes)
            if must_shrink or (target and self._size > target):
                self._stop("the job was resized")
            elif size > self._size and self._has_gathered(cast, target, now):
                new = name_hosts([node for node, _ in cast if node.id not in self._parts])
                self._stop(f"{new} joined" if new else "the job was resized")

    def _stop_for_drain(self, node: NodeRecord) -> None:
        if not self._limits.is_fixed:
            self._stop(f"{node.host} was drained")
        elif not self.is_stopping:
            reason = f"{node.host} was told to stop"
            self._fail(Failure(JobResult(1, reason), node.id, True), reason)

    def _fail(self, failure: Failure, reason: str) -> None:
        if not (self._failure and self._failure.is_loss):
            self._failure, self._reason, self.is_stopping = failure, reason, True

    def _stop(self, reason: str) -> None:
        if not self.is_stopping:
            self._reason, self.is_stopping = reason, True

    def _conclude(self, now: float) -> JobResult | None:
        """Once all workers have stopped. Returns how the job ends, if it does."""
        for id in self._parts:
            self._nodes[id].slots = {}
        failure, self._failure = self._failure, None
        self._parts, self._size, self.is_stopping, self._suspect_since = {}, 0, False, None
        if not failure:
            return None
        others = [each for each in self._cast(None) if each[0].id != failure.node]
        is_spare = not self._shortfall(others, self._limits.minimum)
        left_out = self._allowance.left_out
        outcome = self._allowance.charge(failure, now - self._began_at, is_spare)
        if self._allowance.left_out != left_out:
            self._reason += ", which is left out since it fails again and again"
        self._reason += self._allowance.describe()
        return outcome

    def _begin_if_possible(self, needed: int, target: int | None, now: float) -> Verdict:
        cast = self._cast(target, only_ready=True)
        if missing := self._shortfall(cast, needed):
            return Waiting(missing)
        if not self._has_gathered(cast, target, now):
            return Waiting("the rest of the workers")
        self._number, self._size = self._number + 1, sum(count for _, count in cast)
        notice = self._reason and f"{self._reason}; all workers start again, as {self._size} rank"
        notice += "s" * bool(notice and self._size > 1)
        master, first_rank = cast[0][0], 0
        assert master.status
        self._idle = msgspec.structs.replace(self._idle, restarts=self._allowance.used)
        for index, (node, count) in enumerate(cast):
            self._parts[node.id] = part = msgspec.structs.replace(
                self._idle,
                number=self._number,
                size=self._size,
                first_rank=first_rank,
                local_size=count,
                node=index,
                nodes=len(cast),
                address=node.address if len(cast) > 1 else "",
                master_address=master.address if len(cast) > 1 else "",
                master_port=master.status.free_port,
                notice=notice,
            )
            node.slots = dict(enumerate(part.ranks))
            first_rank += count
        self._began_at, self._may_inherit, self.has_begun = now, False, True
        return Begun(notice)

    def _cast(self, target: int | None, only_ready: bool = False) -> Cast:
        nodes = [
            node
            for node in self._nodes.values()
            if node.capacity and not node.is_leaving and node.id != self._allowance.left_out
        ]
        if only_ready:
            nodes = [node for node in nodes if node.status]
            nodes = [node for node in nodes if node.address] or nodes[:1]
        if self._limits.is_numbered:
            numbered = {n.status.node_rank: n for n in reversed(nodes) if n.status}
            nodes = [numbered[rank] for rank in sorted(numbered)]
        cast, room = [], target or sum(node.capacity for node in nodes)
        for node in nodes[: self._limits.most_nodes]:
            if count := min(room, node.capacity):
                cast.append((node, count))
                room -= count
        return cast

    def _shortfall(self, cast: Cast, needed: int) -> str:
        is_first, size = not self.has_begun, sum(count for _, count in cast)
        fewest = self._limits.nodes_needed(is_first)
        if len(cast) < fewest and self._limits.is_numbered:
            absent = set(range(fewest)) - {n.status.node_rank for n, _ in cast if n.status}
            return f"a node with --node-rank {', '.join(map(str, sorted(absent)[:16]))}"
        return self._limits.shortfall(size, len(cast), needed, is_first)

    def _has_gathered(self, cast: Cast, target: int | None, now: float) -> bool:
        """Whether to stop waiting for more nodes, each of which would take another attempt."""
        size, limits = sum(count for _, count in cast), self._limits
        is_coming = sum(count for _, count in self._cast(target)) > size
        if is_coming and not self.has_begun:
            return False
        is_full = size == target or len(cast) == limits.most_nodes
        may_come = is_coming or (limits.is_alone and not is_full)
        return not may_come or now >= self._last_arrival + limits.last_call
