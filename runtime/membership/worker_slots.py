"""Which workers a daemon should have, and what their endings mean."""

from dataclasses import dataclass

from shoal.runtime.protocol.control import JobResult, describe_exit
from shoal.runtime.protocol.elastic import ALIVE, Phase, Worker
from shoal.runtime.protocol.requests import Stage

# Failures without progress end the job: 3 errors of one slot, or 10 deaths by a signal.
STRIKES, _ERROR, KILL = 30, 10, 3
# Starting a worker takes the processor, so the survivors regroup first.
_FIRST_RETRY = 0.2
_LAST_RETRY = 60.0


def strikes_for(was_killed: bool) -> int:
    return KILL if was_killed else _ERROR


@dataclass
class Slot:
    number: int
    label: int
    phase: Phase = "down"
    has_state_since: int = 0
    # Whether the job has begun without its worker, and so does not depend on it.
    is_late: bool = False
    is_training: bool = False
    # Whether `elastic.run` has returned, and whether it has raised what no retry would cure.
    has_returned: bool = False
    has_erred: bool = False
    has_hung: bool = False
    # Whether a later generation has begun while its worker was dying.
    is_outlived: bool = False
    retry_at: float = 0.0
    failed_starts: int = 0
    strikes: int = 0


class WorkerSlots:
    def __init__(self, host: str) -> None:
        self._host = host
        self._slots: dict[int, Slot] = {}
        self._wanted: dict[int, int] = {}
        self._has_begun = False
        self._progress = 0
        self._network_strikes = 0
        # Whether the workers start and stop all together, as they do before `elastic.run`.
        self.is_together = False
        self.is_finishing = False
        self.has_trained = False
        # Whether the current generation has lost a member here.
        self.is_broken = False
        self.failure: JobResult | None = None
        self.is_failure_secondary = False
        self.start_failure: JobResult | None = None
        self.fatal: JobResult | None = None

    def report(self, hides_waiting: bool) -> list[Worker]:
        return [
            Worker(
                slot.number,
                slot.label,
                "member" if hides_waiting and slot.phase == "waiting" else slot.phase,
                slot.has_state_since,
                slot.failed_starts > 0,
            )
            for _, slot in sorted(self._slots.items())
        ]

    def in_phase(self, *phases: Phase) -> list[Slot]:
        return [slot for slot in self._slots.values() if slot.phase in phases]

    def find(self, label: int) -> Slot | None:
        return next((slot for slot in self.in_phase(*ALIVE) if slot.label == label), None)

    def want(self, labels: dict[int, int]) -> None:
        self._wanted = labels

    def renew(self, labels: range) -> list[Slot]:
        """Forgets the last attempt, whose workers have gone. Returns the slots of the next."""
        self._slots = {n: Slot(n, label, "starting") for n, label in enumerate(labels)}
        self._wanted = dict(enumerate(labels))
        self.failure, self.is_failure_secondary = None, False
        return list(self._slots.values())

    def fill(self, now: float) -> list[Slot]:
        """The slots in which to start a worker now."""
        for slot in self.in_phase("down"):
            if self._wanted.get(slot.number) != slot.label or self.is_finishing:
                del self._slots[slot.number]
        taken = {slot.label for slot in self._slots.values()}
        for number, label in self._wanted.items():
            if number not in self._slots and label not in taken and not self.is_finishing:
                self._slots[number] = Slot(number, label)
        due = [slot for slot in self.in_phase("down") if slot.retry_at <= now]
        for slot in due:
            slot.phase, slot.is_late = "starting", self._has_begun
        return due

    @property
    def next_retry(self) -> float | None:
        return min((slot.retry_at for slot in self.in_phase("down")), default=None)

    def surplus(self) -> list[Slot]:
        """Workers to dismiss. Members are left until their generation ends."""
        idle = self.in_phase("starting", "waiting")
        if self.is_finishing:
            return [slot for slot in idle if slot.is_late]
        return [slot for slot in idle if self._wanted.get(slot.number) != slot.label]

    def seat(self, numbers: list[int]) -> tuple[list[Slot], list[Slot]]:
        """Begins a generation. Returns its members, if all are still there, and the stale."""
        stale = [
            slot
            for slot in self.in_phase("waiting", "member")
            if slot.phase == "member" or (slot.has_state_since and slot.number not in numbers)
        ]
        waiting = {slot.number: slot for slot in self.in_phase("waiting")}
        for slot in self._slots.values():
            slot.is_late |= not (self._has_begun or self.is_together)
            slot.is_outlived = slot.phase == "dying"
        self.failure, self._has_begun = self.failure if self.is_together else None, True
        self.is_broken = not waiting.keys() >= set(numbers)
        seated = [] if self.is_broken else [waiting[number] for number in numbers]
        for slot in seated:
            slot.phase, slot.failed_starts, slot.is_late = "member", 0, False
        self.start_failure = (
            self.start_failure if any(s.failed_starts for s in self._slots.values()) else None
        )
        return seated, stale

    def note(self, stage: Stage, generation: int) -> None:
        slot = self.find(stage.rank)
        if slot is None or (self.is_together and slot.phase == "exiting"):
            return
        match stage.name:
            case "entered":
                slot.is_training = self.has_trained = True
                slot.has_erred = slot.has_returned = False
            case "synced":
                slot.has_state_since = slot.has_state_since or generation
            case "committed" if stage.mark != self._progress:
                self._progress, self._network_strikes = stage.mark, 0
                for each in self._slots.values():
                    each.strikes = 0
            case "finished":
                slot.is_training, slot.has_returned = False, True
            case "erred":
                slot.has_erred = True

    def note_death(self, label: int) -> bool:
        """True if the others need not wait for its exit status, since it was training."""
        slot = self.find(label)
        if not (slot and slot.phase == "member" and slot.is_training):
            return False
        slot.phase, self.is_broken = "dying", True
        return True

    def note_network_failure(self, reason: str) -> None:
        self._network_strikes += 1
        if self._network_strikes >= STRIKES:
            self.fatal = self.fatal or JobResult(1, f"{reason}, again and again without progress")

    def note_exit(
        self,
        label: int,
        status: int,
        last_words: bytes,
        now: float,
        is_first: bool = True,
        is_secondary: bool = False,
    ) -> JobResult | None:
        """Returns the failure, if it is one.

        Unless it `is_first`, it may follow from another. If it `is_secondary`, it is known to.
        """
        slot = self.find(label)
        assert slot
        was, unfinished = slot.phase, slot.is_training or slot.is_late
        if was == "exiting":
            del self._slots[slot.number]
            return None
        if status == 0 and not unfinished:
            slot.phase = "done"
            return None
        code, how = describe_exit(status)
        how = f"hung, and {how}" if slot.has_hung else how
        how += "" if status else " before training had finished"
        failure = JobResult(code or 1, f"worker {label} on {self._host} {how}", last_words)
        has_joined = was in ("member", "dying") or slot.has_state_since
        if (has_joined or not slot.is_late) and not slot.is_outlived:
            is_better = self.is_together and self.is_failure_secondary and not is_secondary
            if is_better or not self.failure:
                self.failure, self.is_failure_secondary = failure, is_secondary
        self.is_broken |= was == "member"
        # Training again would only lead to the same error, and count as progress.
        slot.has_erred |= slot.has_returned and status > 0 and is_first
        self._count(slot, failure, strikes_for(status < 0), bool(has_joined))
        delay = min(_LAST_RETRY, _FIRST_RETRY * 2 ** min(slot.failed_starts, 20))
        slot.phase, slot.retry_at = "down", now + delay
        slot.has_state_since, slot.has_hung = 0, False
        slot.is_training = slot.has_returned = slot.has_erred = slot.is_outlived = False
        return failure

    def _count(self, slot: Slot, failure: JobResult, weight: int, has_joined: bool) -> None:
        repeated = JobResult(
            failure.status,
            f"{failure.reason}, after repeated failures without progress",
            failure.last_words,
        )
        if has_joined:
            slot.strikes += weight
        else:
            slot.failed_starts += 1
        if slot.has_erred:
            self.fatal = self.fatal or failure
        elif slot.strikes >= STRIKES:
            self.fatal = self.fatal or repeated
        elif slot.failed_starts * weight >= STRIKES:
            self.start_failure = repeated
