"""Decides what one node of an elastic job does. Orders, events and the time go in."""

import logging
from typing import Any, Protocol

from shoal.runtime._core import AbortCause
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.worker_slots import Slot, WorkerSlots
from shoal.runtime.protocol.control import Contact, Generation, JobResult
from shoal.runtime.protocol.elastic import (
    ALIVE,
    BEATS,
    UNFINISHED,
    Attempt,
    Directive,
    Formation,
    Release,
    Status,
)
from shoal.runtime.protocol.inspection import Fault
from shoal.runtime.protocol.stdio import Notice

# In heartbeat timeouts: how often to warn of a silent coordinator, and how long a node whose
# workers have finished waits for it.
_PATIENCE = 12


class Hands(Protocol):
    """What a node acts with: its daemon, or a simulation's stand-in."""

    @property
    def is_stopping(self) -> bool: ...
    def provide_for(self, directive: Directive) -> None: ...
    def take_charge(self, saves: bool) -> None: ...
    def start_worker(self, slot: Slot) -> None: ...
    def end_worker(self, label: int, dismissal: int | None) -> None: ...
    def terminate_worker(self, label: int) -> None: ...
    def stop_workers(self, signal: int) -> None: ...
    def begin_generation(self, generation: Generation, index: int) -> None: ...
    def end_generation(self) -> None: ...
    def ask_to_regroup(self) -> None: ...
    def abort(self, cause: AbortCause, rank: int = -1) -> int | None: ...
    def tell(self, news: Fault | Notice) -> None: ...
    def quit(self, outcome: JobResult) -> None: ...


class ElasticNode:
    """Call `tend` after any other method, and then send the `status` if it has changed."""

    def __init__(
        self, id: int, host: str, capacity: int, settings: Settings, hands: Hands, now: float
    ) -> None:
        self.id, self._host, self._capacity = id, host, capacity
        self._settings, self._hands = settings, hands
        self.slots = WorkerSlots(host)
        self.directive = Directive(settings.heartbeat_timeout, lease=None)
        self.formation = Formation(0, [])
        self.attempt = Attempt()
        # Whether any worker of the job is known to have entered `elastic.run`.
        self._is_training = False
        # The rank of each member here, by its label.
        self.ranks: dict[int, int] = {}
        self.is_preempted = self._has_quit = False
        self.heard_at: float | None = None
        self._born, self._warned_at = now, 0.0
        self._address = ""
        # When each worker died whose process has not gone yet.
        self._deaths: dict[int, float] = {}
        self._frozen_beats: dict[int, int] = {}

    def silence(self, now: float) -> float:
        return now - (self.heard_at or self._born)

    def hear(self, order: Directive | Formation | Release, now: float) -> None:
        self.heard_at = now
        match order:
            case Directive():
                self._obey(order, now)
            case Formation() if order.number > self.formation.number:
                self._form(order)
            case Release(outcome):
                if outcome.is_eviction:
                    self._hands.take_charge(saves=False)
                self._hands.quit(outcome)

    def beat(self, now: float, frozen: list[int]) -> None:
        """`frozen` are the workers that a signal has stopped."""
        timeout, silence = self.directive.heartbeat_timeout, self.silence(now)
        problem = f"no word from the coordinator for {silence:.0f} s"
        problem += "" if self.heard_at else "; check its address and the key file or --rdzv-id"
        is_spent = self.slots.is_together and self.attempt.restarts >= self.attempt.max_restarts
        if is_spent and self.slots.failure and silence >= timeout:
            failure = self.slots.failure
            self._hands.quit(JobResult(1, f"{problem}, and {failure.reason}", failure.last_words))
        elif self._is_done() and silence >= _PATIENCE * timeout:
            self._hands.quit(JobResult(0))
        elif self._must_quit(silence):
            self._hands.quit(JobResult(UNFINISHED if self.heard_at else 1, problem))
        elif silence >= timeout and now - self._warned_at >= _PATIENCE * timeout:
            self._warned_at = now
            self._hands.tell(Notice(f"{self._host}: {problem}"))
        self._keep_lease(silence)
        self._kill_frozen_workers(frozen)

    def tend(self, now: float) -> float | None:
        """Starts and dismisses workers as needed. Returns when to call it again."""
        slots, hands = self.slots, self._hands
        for slot in slots.in_phase("waiting") if hands.is_stopping else slots.surplus():
            self._dismiss(slot)
        if hands.is_stopping or self._has_quit:
            return None
        if slots.is_together:
            self._follow(Attempt() if self.is_preempted else self.directive.attempt)
            return None
        for slot in slots.fill(now):
            hands.start_worker(slot)
        return slots.next_retry

    def status(self, contact: Contact, holds_back: bool = False, **facts: Any) -> Status:
        """`facts` are the fields that tell of the node's commits and its network.

        A node that `holds_back` keeps the next generation from forming.
        """
        slots, directive, workers = self.slots, self.directive, self.slots.report(holds_back)
        return Status(
            *(self._host, self._capacity, contact, workers, self.formation.number),
            members=self.formation.members if directive.wants_members else [],
            is_broken=slots.is_broken,
            address=self._address,
            has_state_dir=bool(self._settings.state_dir),
            is_training=slots.has_trained or self._is_training,
            is_leaving=self.is_preempted or directive.leave,
            is_preempted=self.is_preempted,
            has_short_lease=directive.has_short_lease,
            failure=slots.failure,
            start_failure=slots.start_failure,
            fatal=slots.fatal,
            is_failure_secondary=slots.is_failure_secondary,
            attempt=self.attempt,
            **facts,
        )

    def note_registration(self, label: int) -> bool:
        """False if nothing can be decided yet, since other members have still to leave."""
        if not (slot := self.slots.find(label)):
            return True
        was_member = slot.phase == "member"
        slot.phase = "exiting" if slot.phase == "exiting" else "waiting"
        return not (was_member and self.slots.in_phase("member"))

    def note_death(self, label: int, now: float) -> bool:
        """True if the others go on before its process has gone."""
        if is_lost := label in self.ranks and self.slots.note_death(label):
            self._deaths[label] = now
            self._hands.abort(AbortCause.RANK_DIED, self.ranks[label])
        return is_lost

    def note_exit(self, label: int, status: int, last_words: bytes, now: float) -> bool:
        """Returns whether it has failed."""
        hands, rank = self._hands, self.ranks.pop(label, None)
        was_member = rank is not None or label in self._deaths
        silence = now - self._deaths.pop(label, now)
        culprit = hands.abort(AbortCause.RANK_DIED, rank) if rank is not None and status else None
        is_first, is_secondary = (
            culprit is not None and culprit == rank,
            culprit not in (None, rank),
        )
        failure = self.slots.note_exit(label, status, last_words, now, is_first, is_secondary)
        # If all are to start again, the coordinator says why.
        ends_attempt = self.slots.is_together and not self.slots.has_trained
        is_fault = failure is self.slots.failure if ends_attempt else was_member
        if failure and is_fault and not hands.is_stopping:
            hands.tell(Fault(self._host, failure.reason, silence))
        if rank is not None:
            hands.abort(AbortCause.RANK_DIED if failure else AbortCause.RANK_LEFT, rank)
        if failure:
            is_expected = hands.is_stopping or status == UNFINISHED or ends_attempt
            hands.tell(Notice(failure.reason, logging.INFO if is_expected else logging.WARNING))
        return bool(failure)

    def dismiss_all(self) -> None:
        self._has_quit = True
        for slot in self.slots.in_phase("starting", "waiting", "member"):
            self._dismiss(slot)
        self._hands.abort(AbortCause.MEMBER_LOST)

    def _obey(self, directive: Directive, now: float) -> None:
        hands, earlier, self.directive = self._hands, self.directive, directive
        self._is_training |= directive.is_training
        self.slots.is_together = not self._is_training
        if self._is_training:
            self.slots.want(directive.slots)
        self.slots.is_finishing = directive.is_finishing
        hands.provide_for(directive)
        if directive.saves:
            hands.take_charge(saves=True)
        if directive.abort == self.formation.number:
            self._kill_hung_workers(directive.hung, now)
            hands.abort(AbortCause.MEMBER_LOST)
        if directive.regroup == self.formation.number:
            hands.ask_to_regroup()
        if directive.stop and directive.stop != earlier.stop:
            hands.stop_workers(directive.stop)

    def _follow(self, wanted: Attempt) -> None:
        slots, hands = self.slots, self._hands
        if wanted.number == self.attempt.number:
            return
        alive = slots.in_phase(*ALIVE)
        if any(slot.has_state_since for slot in alive):
            return  # Training has begun meanwhile, as the coordinator is about to hear.
        for slot in alive:
            if slot.phase == "waiting":
                self._dismiss(slot)
            elif slot.phase != "exiting":
                slot.phase = "exiting"
                hands.terminate_worker(slot.label)
        if slots.has_trained:
            slots.has_trained = False
            hands.abort(AbortCause.MEMBER_LOST)
        if not alive:
            self.attempt = wanted
            for slot in slots.renew(wanted.ranks):
                hands.start_worker(slot)

    def _form(self, formation: Formation) -> None:
        self.formation, self.ranks, seats = formation, {}, formation.seats
        index = next((i for i, seat in enumerate(seats) if seat.node == self.id), None)
        self._hands.end_generation()
        if self.id in formation.members and index is None:
            self.slots.is_broken = True
            return
        seated, stale = self.slots.seat([] if index is None else seats[index].slots)
        for slot in stale:
            self._dismiss(slot)
        self._hands.take_charge(saves=index == 0)
        if index is None or not seated:
            return
        table = RankTable.filling([len(seat.slots) for seat in seats])
        self.ranks = {s.label: rank for s, rank in zip(seated, table.nodes[index], strict=True)}
        self._address = seats[index].address
        self._hands.begin_generation(
            Generation(formation.number, table, cause=formation.cause, drained=formation.drained),
            index,
        )

    def _dismiss(self, slot: Slot) -> None:
        was, slot.phase = slot.phase, "exiting"
        status = UNFINISHED if self._hands.is_stopping else 0
        self._hands.end_worker(slot.label, status if was == "waiting" else None)

    def _is_done(self) -> bool:
        done = len(self.slots.in_phase("done"))
        return self.slots.is_together and 0 < done == self.attempt.local_size

    def _must_quit(self, silence: float) -> bool:
        directive, patience = self.directive, self._settings.elastic_timeout
        # With no coordinator to arrange a handover, a drain is over after the commit.
        if self.is_preempted and self._settings.state_dir and not self.slots.in_phase("member"):
            return silence >= directive.heartbeat_timeout
        if not self.heard_at:
            return silence >= patience
        if directive.lease is None:
            return False
        return silence >= max(directive.lease, patience if directive.may_pause else 0)

    def _keep_lease(self, silence: float) -> None:
        """Once it has run out, other nodes may resume from the snapshot, and write their own."""
        lease = self.directive.lease
        if lease is not None and silence >= lease:
            self._hands.abort(AbortCause.MEMBER_LOST)
            self.slots.is_broken |= bool(self.slots.in_phase("member"))
            if silence >= lease + self.directive.heartbeat_timeout:
                self._hands.take_charge(saves=False)

    def _kill_hung_workers(self, ranks: tuple[int, ...], now: float) -> None:
        """The others do not wait for its end, which the kernel may put off."""
        for slot in self.slots.in_phase("member"):
            if self.ranks.get(slot.label) in ranks:
                slot.has_hung = True
                self._hands.end_worker(slot.label, None)
                self.note_death(slot.label, now)

    def _kill_frozen_workers(self, frozen: list[int]) -> None:
        """Counts beats and not seconds, since the daemon may have been frozen with them."""
        is_everyone = len(frozen) >= self.directive.job_size
        self._frozen_beats = {
            label: self._frozen_beats.get(label, 0) + 1 for label in frozen if not is_everyone
        }
        for label, beats in self._frozen_beats.items():
            if beats == BEATS:
                self._hands.tell(Notice(f"worker {label} is stopped and holds up the job"))
                self._hands.end_worker(label, None)
