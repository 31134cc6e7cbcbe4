"""How often an elastic job's workers may all start again after a failure."""

from dataclasses import dataclass

from shoal.runtime.membership.worker_slots import KILL, STRIKES, strikes_for
from shoal.runtime.protocol.control import JobResult

# An attempt of this many seconds shows that the script works, so earlier failures are forgiven.
_PROOF = 3600.0


@dataclass(frozen=True)
class Failure:
    outcome: JobResult
    node: int
    # Whether the whole node went.
    is_loss: bool = False


class Allowance:
    """Without a `limit`, lost nodes are free, and the workers' failures count as in elastic.run."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._strikes = 0
        self._culprits: set[int] = set()
        self.most = STRIKES // KILL - 1 if limit is None else limit
        self.used = 0
        # A node that takes no part. There is only ever one, so that a broken script ends soon.
        self.left_out: int | None = None

    def charge(self, failure: Failure, lasted: float, is_spare: bool) -> JobResult | None:
        """Returns how the job ends, if it does. It could go on without a node that `is_spare`."""
        self.used += 1
        outcome = failure.outcome
        if self._limit is not None:
            return outcome if self.used > self._limit else None
        if lasted >= _PROOF:
            self._strikes, self._culprits = 0, set()
        if not failure.is_loss:
            self._strikes += strikes_for(was_killed=outcome.status > 128)
            self._culprits.add(failure.node)
        if self._strikes < STRIKES:
            return None
        if is_spare and len(self._culprits) == 1 and self.left_out is None:
            self.left_out, self._strikes, self._culprits = failure.node, 0, set()
            return None
        reason = f"{outcome.reason}, after repeated failures; --max-restarts allows more"
        return JobResult(outcome.status, reason, outcome.last_words)

    def describe(self) -> str:
        return "" if self._limit is None else f" (restart {self.used} of {self._limit})"
