"""Decides who is in an elastic job. Events and the time go in, and actions come out."""

import logging
import signal
from collections import Counter
from collections.abc import Sequence

from shoal.runtime.base.settings import Settings
from shoal.runtime.membership import attempts, events
from shoal.runtime.membership.absence import Absence, name_hosts
from shoal.runtime.membership.causes import Causes
from shoal.runtime.membership.events import Action, Event, Limits, Send
from shoal.runtime.membership.fixed_coordinator import STOP_WAIT, Signalled
from shoal.runtime.membership.health import Finding
from shoal.runtime.membership.node_table import NodeRecord, NodeTable
from shoal.runtime.membership.succession import SHORT_LEASE, Succession, describe_generation
from shoal.runtime.protocol.control import JobResult, signal_name
from shoal.runtime.protocol.elastic import (
    ALIVE,
    BEATS,
    UNFINISHED,
    Directive,
    Formation,
    Release,
    Seat,
    Status,
)
from shoal.runtime.protocol.stdio import NodeLoss, Notice

# Newcomers wait this many seconds for others that are starting, to share one reset.
_GATHER = 2.0
# A wait is announced after this many seconds.
_FIRST_WARNING = 3.0


class ElasticCoordinator:
    """`incarnation` is 0 inside `launch`, and otherwise grows from one start to the next."""

    def __init__(self, limits: Limits, settings: Settings, incarnation: int, now: float) -> None:
        self._limits = limits
        self._settings = settings
        self._timeout = settings.heartbeat_timeout
        self._target = limits.target
        self._start_size = limits.start
        lease = SHORT_LEASE * self._timeout if limits.needs_lease else None
        lease = settings.elastic_timeout if incarnation else lease
        self._succession = Succession(incarnation, limits.has_begun, self._timeout, lease, now)
        self._node_table = NodeTable()
        self._absence = Absence(self._node_table, settings, limits)
        self._attempts = attempts.Attempts(self.nodes, limits, settings, incarnation)
        self._causes = Causes()
        self._gone: dict[int, Release] = {}
        self._actions: list[Action] = []
        self._last_event = self._waiting_since = self._regrouped_at = now
        self._warn_after = _FIRST_WARNING
        self._gathering_since: float | None = None
        self._resets = -1
        self._regroup = self._abort = 0
        self._hang = Finding("")
        self._is_training = self._had_state = self._has_state_dir = self._is_finishing = False
        # What went wrong in this generation, and how the last node went.
        self._failure: JobResult | None = None
        self._last_loss = JobResult(1)
        # How the job ends, the signal for its workers, and how long they get.
        self._ending: tuple[JobResult, int, float] | None = None
        self.outcome: JobResult | None = None
        # When `handle` must be called again, even with no event.
        self.deadline = now

    @property
    def nodes(self) -> dict[int, NodeRecord]:
        return self._node_table.nodes

    @property
    def has_started(self) -> bool:
        return self._succession.formation.number > 0 or self._attempts.has_begun

    @property
    def is_ending(self) -> bool:
        return bool(self._ending or self._is_finishing)

    def has_yet_to_start(self, id: int) -> bool:
        """Whether the node's end would be a failure to start the job."""
        node = self.nodes[id]
        is_loading = len(self.nodes) > 1 and not (node.status and node.status.has_engine)
        return not self.has_started or (is_loading and not self._succession.formation.number)

    def is_regrouping(self) -> bool:
        """Whether the job wants a new generation, or any worker waits for one."""
        is_wanted = self._succession.formation.number in (self._abort, self._regroup)
        workers = (worker for node in self.nodes.values() for worker in node.workers)
        return not self.is_ending and (is_wanted or any(w.phase == "waiting" for w in workers))

    def is_changing(self) -> bool:
        """Whether the workers are being stopped for a new attempt, or have yet to regroup."""
        return self.is_regrouping() if self._is_training else self._attempts.is_stopping

    def handle(self, batch: Sequence[Event], now: float) -> list[Action]:
        """Takes all the events that have piled up, since one decision serves them all."""
        if (pause := now - self._last_event) > self._timeout / 2:
            # It was this process that slept, not the nodes.
            for node in self.nodes.values():
                node.heard += pause
        self._last_event = now
        changes = [self._note(event, now) for event in batch]
        if self.outcome:
            self.deadline = now + self._timeout
        elif any(changes) or now >= self.deadline:
            self._decide(now)
        actions, self._actions = self._actions, []
        return actions

    def _note(self, event: Event, now: float) -> bool:
        match event:
            case events.Heard(node, status):
                return self._hear(node, status, now)
            case events.Expected(node, host, capacity) if node not in self._gone:
                record = self.nodes.setdefault(node, NodeRecord(node, host, 0, now))
                record.capacity, record.is_drained = capacity, False
            case events.Lost(node, reason, has_exited) if node in self.nodes:
                self._lose(self.nodes[node], reason, has_exited)
            case events.Drain(node) if node in self.nodes:
                self.nodes[node].is_drained = True
            case events.Resize(size):
                self._target = size
                self._causes.note_resize()
            case events.Abandon(reason):
                self._end(JobResult(1, reason), now)
            case Finding(text, is_fatal=True):
                self._end(JobResult(1, text), now)
            case Finding() if event.hung and event.generation == self._succession.formation.number:
                self._abort, self._hang = event.generation, event
            case Signalled(number):
                self._on_signal(number, now)
        return True

    def _hear(self, id: int, status: Status, now: float) -> bool:
        if release := self._gone.get(id) or (self.outcome and Release(self.outcome)):
            self._actions.append(Send(id, release))
            return False
        if id not in self.nodes:
            self.nodes[id] = NodeRecord(id, status.host, status.capacity, now)
            self.nodes[id].slots = {
                worker.slot: worker.label for worker in status.workers if worker.phase != "exiting"
            }
        node = self.nodes[id]
        if notice := self._absence.hear(node, now):
            self._actions.append(Notice(notice))
        is_first = node.status is None
        is_news, node.status, node.heard = status != node.status, status, now
        self._succession.hear(id, status, now)
        if is_first and not (self._is_training or status.is_training):
            self._attempts.welcome(node, status.attempt, now)
        if is_news:
            node.directive, node.address = None, node.address or status.address
            # A worker that is being stopped may get as far as `elastic.run`.
            is_doomed = self._attempts.is_stopping and status.attempt.number
            self._is_training |= status.is_training and (node.holds_state or not is_doomed)
            self._has_state_dir |= status.has_state_dir
        elif node.directive:
            self._actions.append(Send(id, node.directive))
        # Only a repeated report shows that the formation was lost, and is not still on its way.
        formation = self._succession.formation
        if status.generation < formation.number and (is_first or not is_news):
            self._actions.append(Send(id, formation))
        return is_news

    def _on_signal(self, number: int, now: float) -> None:
        reason = f"stopped by {signal_name(number)}"
        if self._ending and number == signal.SIGINT:
            self._ending = (self._ending[0], signal.SIGKILL, self._ending[2])
        elif number == signal.SIGTERM and self._is_training:
            self._suspend(reason, now)
        else:
            passed_on = signal.SIGTERM if number == signal.SIGPIPE else number
            self._end(JobResult(128 + number, reason), now, passed_on)

    def _decide(self, now: float) -> None:
        self._evict(now)
        statuses = [node.status for node in self.nodes.values() if node.status]
        if self._is_training:
            self._node_table.allot(self._target, self._limits.most_nodes)
            self._look_for_an_ending(statuses, now)
        else:
            self._review_attempt(statuses, now)
        if self.is_ending:
            self._wind_up(statuses, now)
        else:
            if self._is_training:
                self._advance(now)
            self._release_leavers()
        if not self.outcome:
            self._direct(now)
        silences = [
            self._absence.due(n) for n in self.nodes.values() if n.status and not n.is_awaited
        ]
        self.deadline = min([now + self._timeout / BEATS, *silences])

    def _evict(self, now: float) -> None:
        is_stopping = self._attempts.is_stopping and not self._is_training
        may_wait = self.has_started and not (self._ending or is_stopping)
        findings = self._absence.judge(now, may_wait, self._had_state and not self._has_state_dir)
        self._actions += map(Notice, findings.notices)
        if findings.has_rerouted:
            self._abort = self._succession.formation.number
        for node, reason in findings.evictions:
            self._lose(node, reason, has_exited=False)

    def _lose(self, node: NodeRecord, reason: str, has_exited: bool) -> None:
        succession = self._succession
        self._last_loss = JobResult(UNFINISHED if node.is_leaving else 1, f"{node.host}: {reason}")
        has_work = any(worker.phase != "done" for worker in node.workers)
        if succession.includes(node.id) and (has_work or not node.workers):
            self._failure = self._failure or JobResult(1, self._last_loss.reason)
            self._abort = succession.formation.number
            self._causes.note_member(node, has_failed=True)
        succession.lose(node.id, node.heard, has_exited)
        self._attempts.lose(node, self._last_loss)
        self._start_size = self._limits.minimum
        if not (self._ending or self.outcome):
            silence = 0.0 if has_exited else self._last_event - node.heard
            text = f"lost {node.host}: {reason}"
            self._actions.append(NodeLoss(text, host=node.host, reason=reason, silence=silence))
        self._release(node, Release(JobResult(UNFINISHED, f"evicted: {reason}", is_eviction=True)))

    def _release(self, node: NodeRecord, release: Release) -> None:
        del self.nodes[node.id]
        self._gone[node.id] = release
        self._actions.append(Send(node.id, release))

    def _review_attempt(self, statuses: list[Status], now: float) -> None:
        for status in statuses:
            if status.fatal:
                self._end(status.fatal, now)
            if status.is_broken and status.generation == self._succession.formation.number:
                self._abort = status.generation
        if self._is_all_preempted(statuses):
            self._suspend("every node was preempted", now)
        if not self.is_ending:
            self._advance_attempt(statuses, now)

    def _advance_attempt(self, statuses: list[Status], now: float) -> None:
        needed = self._limits.minimum if self._attempts.has_begun else self._start_size
        match self._attempts.review(min(needed, self._target or needed), self._target, now):
            case JobResult(status=0):
                self._is_finishing, self._failure = True, None
            case JobResult() as outcome:
                self._end(outcome, now)
            case attempts.Waiting(what):
                self._wait(what, now)
            case attempts.Begun(notice):
                self._waiting_since, self._warn_after = now, _FIRST_WARNING
                if self._count_reset(JobResult(1, notice.partition(";")[0]), now) and notice:
                    self._actions.append(Notice(notice))
            case _ if any(w.phase in ("waiting", "member") for s in statuses for w in s.workers):
                self._advance(now)
            case _:  # The script may never call `init()`.
                self._waiting_since, self._warn_after = now, _FIRST_WARNING

    def _is_all_preempted(self, statuses: list[Status]) -> bool:
        is_preempted = bool(statuses) and all(status.is_preempted for status in statuses)
        return is_preempted and len(statuses) == len(self.nodes) and not self._limits.is_open

    def _look_for_an_ending(self, statuses: list[Status], now: float) -> None:
        number = self._succession.formation.number
        workers = [worker for status in statuses for worker in status.workers]
        self._is_finishing |= any(worker.phase == "done" for worker in workers)
        sound = sum(worker.phase in ALIVE and not worker.failed_start for worker in workers)
        for status in statuses:
            if status.generation == number:
                self._failure = self._failure or status.failure
                self._abort = number if status.is_broken else self._abort
            if status.fatal:
                self._end(status.fatal, now)
            if status.start_failure and sound < self._limits.minimum:
                self._end(status.start_failure, now)
        if self._is_finishing:
            if self._failure:
                self._abort = number
            return
        holds_state = any(node.holds_state for node in self.nodes.values())
        self._had_state |= holds_state
        if self._is_all_preempted(statuses):
            self._suspend("every node was preempted", now)
        elif self._had_state and not holds_state and not self._has_state_dir:
            reason = (
                "the training state is lost, since no node holds it and there is no --state-dir"
            )
            last = self._last_loss if self._last_loss.reason else self._failure or self._last_loss
            self._end(JobResult(last.status, f"{reason}; {last.reason}", last.last_words), now)

    def _advance(self, now: float) -> None:
        succession = self._succession
        present = {node.id for node in self.nodes.values() if node.status}
        is_whole = present.issuperset(succession.formation.members)
        newest = max(
            (node.status.generation for node in self.nodes.values() if node.status), default=0
        )
        if newest > succession.formation.number:
            return  # Its members have been asked for.
        # That attempt began only once any other members had stopped.
        is_settled = self._attempts.has_inherited_all and not self._is_training
        voters = present.union(succession.formation.members) if is_settled else present
        if succession.has_quorum(voters, now):
            self._abort = self._abort if is_whole else succession.formation.number
            self._succeed(now)
        elif is_whole:
            self._warn("the last coordinator's nodes to report, or to stop by themselves", now)
        else:
            self._wait("a majority of the last generation's nodes", now)

    def _succeed(self, now: float) -> None:
        """Ends the generation if there is a reason to, and forms the next once that is possible."""
        succession, number = self._succession, self._succession.formation.number
        seats = self._node_table.plan(number, self._target)
        members = [node for node in self.nodes.values() if succession.includes(node.id)]
        for node in members:
            status = node.status
            self._causes.note_member(
                node, bool(status and status.generation == number and status.is_broken)
            )
        # If the job is to end for its resets, the report needs the last worker's exit status.
        awaited = ("member", "dying") if self._resets == self._limits.resets else ("member",)
        seated = {(n.id, w.slot) for n in members for w in n.workers if w.phase in awaited}
        behind = [node for node in members if not node.status or node.status.generation < number]
        if not (succession.has_ended or self._abort == number or self._regroup == number):
            self._waiting_since, self._warn_after = now, _FIRST_WARNING
            if not behind and self._is_worth_a_reset(seats, seated, now):
                self._regroup = number
        elif seated or behind:
            # The news travels from node to node, and may have been lost on the way.
            if succession.has_ended and now >= self._waiting_since + self._timeout:
                self._abort = number
            self._regrouped_at = now
            named = name_hosts([self.nodes[id] for id, _ in seated] + behind)
            self._warn(f"the workers on {named} to regroup", now, is_urgent=False)
        elif not succession.is_fenced(now):
            self._warn("the lost nodes to stop by themselves", now)
        elif missing := self._shortfall(seats):
            self._wait(missing, now, is_urgent=self._is_training and number > 0)
        else:
            self._form(seats, now)

    def _is_worth_a_reset(
        self, seats: list[Seat], seated: set[tuple[int, int]], now: float
    ) -> bool:
        planned = {(seat.node, slot) for seat in seats for slot in seat.slots}
        if not self._is_training or (
            self._node_table.carrier and len(planned) < self._limits.minimum
        ):
            return False
        if planned <= seated:
            self._gathering_since = None
            return planned != seated
        if self._gathering_since is None:
            self._gathering_since = now
        return now >= self._gathering_since + _GATHER or not self._are_more_coming(planned)

    def _are_more_coming(self, planned: set[tuple[int, int]]) -> bool:
        for node in self.nodes.values():
            failed_start = {worker.slot for worker in node.workers if worker.failed_start}
            if any((node.id, slot) not in planned for slot in node.slots.keys() - failed_start):
                return True
        return False

    def _shortfall(self, seats: list[Seat]) -> str:
        planned = {(seat.node, slot) for seat in seats for slot in seat.slots}
        if not self._is_training:
            is_whole = len(planned) >= self._attempts.size
            return "" if is_whole else f"{self._attempts.size} workers; {len(planned)} can train"
        has_failed_start = any(w.failed_start for node in self.nodes.values() for w in node.workers)
        is_first = not self._succession.formation.number
        needed = self._start_size if is_first and not has_failed_start else self._limits.minimum
        needed = min(needed, self._target or needed)
        if missing := self._limits.shortfall(len(planned), len(seats), needed):
            return missing
        return "the rest of the workers" if is_first and self._are_more_coming(planned) else ""

    def _wait(self, what: str, now: float, is_urgent: bool = True) -> None:
        self._warn(what, now, is_urgent and self.has_started)
        # A member that was slow to leave has not used up the time.
        limit, since = self._settings.elastic_timeout, max(self._waiting_since, self._regrouped_at)
        # A coordinator that gives up must outlast the leases, since its successor knows nothing.
        if now >= since + limit + 2 * self._timeout * bool(self._limits.is_alone):
            status = UNFINISHED if self._has_state_dir and self._is_training else 1
            self._end(JobResult(status, f"gave up after waiting {limit:g} s for {what}"), now)

    def _warn(self, what: str, now: float, is_urgent: bool = True) -> None:
        waited, period = now - self._waiting_since, self._settings.stall_warning
        if period and waited >= max(self._warn_after, 0 if is_urgent else period):
            self._warn_after = waited + period
            self._actions.append(Notice(f"waited {waited:.0f} s for {what}"))

    def _count_reset(self, cause: JobResult, now: float) -> bool:
        """False if it is one too many."""
        self._resets += 1
        if (limit := self._limits.resets) is not None and self._resets > limit:
            reason = f"the limit of {limit} resets is used up: {cause.reason}"
            self._end(JobResult(1, reason, cause.last_words), now)
        return not self._ending

    def _form(self, seats: list[Seat], now: float) -> None:
        if not self._is_training:  # The workers have been told their ranks.
            seats.sort(key=lambda seat: self.nodes[seat.node].slots[0])
        elif not self._count_reset(self._failure or JobResult(1, "the hosts changed"), now):
            return
        hub = self.nodes[seats[0].node].status
        assert hub
        number = self._succession.next_number()
        size, members = sum(len(seat.slots) for seat in seats), [seat.node for seat in seats]
        formation = Formation(number, members, seats, hub.contact, *self._causes.explain(size))
        self._succession.begin(formation, now)
        self._failure = self._gathering_since = None
        self._last_loss = JobResult(1)
        self._waiting_since, self._warn_after = now, _FIRST_WARNING
        # The lease goes first, since it may have to be short before the generation trains.
        self._direct(now)
        self._actions += [Send(node.id, formation) for node in self.nodes.values() if node.status]
        text = f"generation {describe_generation(number)}: {size} ranks on {len(seats)} node(s)"
        self._actions.append(Notice(text, logging.INFO))

    def _release_leavers(self) -> None:
        succession, nodes = self._succession, list(self.nodes.values())
        is_stepping = any(worker.phase == "member" for node in nodes for worker in node.workers)
        for node in nodes:
            if not node.is_leaving or self._node_table.wanted_of(node):
                continue
            if not self._is_training and node.status and node.status.attempt.number:
                continue  # Its workers get their grace period.
            # A member must know that it is leaving, and the others may need it for their last step.
            status = node.status
            knows = (
                status and status.is_leaving and status.generation == succession.formation.number
            )
            if not succession.includes(node.id) or (knows and not is_stepping):
                self._actions.append(Notice(f"{node.host} has been drained"))
                self._release(node, Release(JobResult(UNFINISHED, "this node has been drained")))

    def _direct(self, now: float) -> None:
        node_table, succession = self._node_table, self._succession
        probes = node_table.choose_witnesses()
        known = [(node, node.status) for node in self.nodes.values() if node.status]
        nearby: Counter[str] = Counter()
        for node, status in known:
            nearby[status.contact.machine] += len(node.slots)
        size = sum(len(node.slots) for node in self.nodes.values())
        has_hub = any(id in self.nodes for id in succession.formation.members[:1])
        saver = None if has_hub else next(iter(node_table.best_stocked()), None)
        is_finishing = self._is_finishing or (not self._is_training and self._attempts.has_finisher)
        for node, status in known:
            directive = Directive(
                heartbeat_timeout=self._timeout,
                lease=succession.lease(now),
                has_short_lease=succession.has_short_lease(now),
                may_pause=not self._limits.is_alone,
                slots=node_table.wanted_of(node),
                job_size=size,
                nearby=size if self._limits.is_one_machine else nearby[status.contact.machine],
                has_peers=len(self.nodes) > 1,
                is_training=self._is_training,
                attempt=self._attempts.order_for(node),
                regroup=self._regroup,
                abort=self._abort,
                hung=self._hang.hung if self._hang.generation == self._abort else (),
                probe={n.id: n.status.contact for n in probes.get(node.id, ()) if n.status},
                wants_members=status.generation > succession.formation.number,
                saves=node is saver,
                leave=node.is_drained,
                is_finishing=is_finishing,
                stop=self._ending[1] if self._ending else 0,
            )
            if directive != node.directive:
                node.directive = directive
                self._actions.append(Send(node.id, directive))

    def _suspend(self, cause: str, now: float) -> None:
        loss = "" if self._has_state_dir else "; nothing is saved without --state-dir"
        self._end(JobResult(UNFINISHED, f"{cause} before training had finished{loss}"), now)

    def _end(self, outcome: JobResult, now: float, stop_signal: int = signal.SIGTERM) -> None:
        if not self._ending:
            self._ending = (outcome, stop_signal, now + self._settings.grace_period + STOP_WAIT)

    def _wind_up(self, statuses: list[Status], now: float) -> None:
        is_busy = any(worker.phase in ALIVE for status in statuses for worker in status.workers)
        if is_busy and not (self._ending and now >= self._ending[2]):
            return
        self.outcome = self._ending[0] if self._ending else self._failure or JobResult(0)
        self._actions += [Send(id, Release(self.outcome)) for id in self.nodes]
