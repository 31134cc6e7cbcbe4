"""Lets all ranks agree on the step at which to commit or regroup, at almost no cost per step."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shoal._collectives import session
from shoal._collectives.meeting import meet
from shoal._collectives.ops import Max
from shoal._collectives.uneven import are_all_ending
from shoal._elastic import termination
from shoal.runtime.protocol.stdio import Notice

_VOTE_PERIOD = 0.025
# The timer never spends more than this share of the time on commits.
_COMMIT_SHARE = 0.02
# But it may spend this share where faults keep rolling the job back.
_SHARE_UNDER_FAULTS = 0.1
# A value that only rank 0 has is committed at once, but no sooner than this after the last commit.
_LEAST_INTERVAL = 1.0
# Seconds by which a first step must exceed the others to be worth a word.
_NOTICEABLE = 1.0


class Verdict(NamedTuple):
    regroup: float
    commit: float
    step_seconds: float
    # The attributes that rank 0 has changed since the last commit, and those that others have.
    root_changes: float = 0
    other_changes: float = 0
    # A rank in `join()` adds zeros, which raises this.
    absence: float = -1


_NOTHING = Verdict(0, 0, 0)


class _History:
    """What this process has seen, through all its generations."""

    def __init__(self) -> None:
        self.began_at = self.committed_at = time.monotonic()
        self.rollbacks = 0
        self.commit_seconds = self.step_seconds = 0.0


_history = _History()


def choose_interval(wanted: float, cost: float, seconds_per_rollback: float) -> float:
    """Young's rule gives the interval at which commits and redone steps cost least together."""
    best = max(math.sqrt(2 * cost * seconds_per_rollback), cost / _SHARE_UNDER_FAULTS)
    return min(wanted and max(wanted, cost / _COMMIT_SHARE), best if cost else math.inf)


class Pacer:
    """Make a new one in each generation."""

    # Fast steps vote about this often, in seconds, and read the result at the next vote. Slow steps
    # can afford to wait for it.
    _period = _VOTE_PERIOD
    _longest_stride = 8
    _slow_step = 0.1

    def __init__(self) -> None:
        self.countdown = self._stride = 1
        self._waits = False
        self._pending: int | None = None
        self._voted_at = time.monotonic()
        self._pause: float | None = None
        self._plan_commit(0.0)

    def note_resumption(self, is_first: bool, has_rolled_back: bool) -> None:
        """A live recovery does not put the timer off, or frequent ones would leave no commits."""
        _history.rollbacks += has_rolled_back
        if is_first or has_rolled_back:
            _history.committed_at = time.monotonic()
        self._plan_commit(0.0)

    def note_pause(self, seconds: float) -> None:
        """The job has just resumed after so long, but its first step may add to that."""
        self._pause, self._voted_at = seconds, time.monotonic()

    def note_commit(self, seconds: float) -> None:
        _history.commit_seconds, _history.committed_at = seconds, time.monotonic()
        self._plan_commit(max(_LEAST_INTERVAL, seconds / _COMMIT_SHARE))

    def vote(self, changes: int = 0) -> Verdict | None:
        """Call this when `countdown` has reached 0. Returns a verdict that calls for action."""
        now = time.monotonic()
        step_seconds, self._voted_at = (now - self._voted_at) / self._stride, now
        self._note_pace(step_seconds)
        verdict = self.settle()
        if not (verdict and (verdict.regroup or verdict.commit)):
            roots = changes if session.rank() == 0 and now >= self._may_commit_at else 0
            others = changes if session.rank() else 0
            ballot = Verdict(
                _wants_to_regroup(), now >= self._commit_at, step_seconds, roots, others
            )
            self._pending = _submit(ballot, "elastic step", blocking=False)
            verdict = self.settle() if self._waits else verdict
        if verdict:
            self._waits = verdict.step_seconds >= self._slow_step
            stride = int(self._period / max(verdict.step_seconds, 1e-6))
            self._stride = min(max(1, stride), self._longest_stride)
        self.countdown = self._stride
        return verdict if verdict and (verdict.regroup or verdict.commit) else None

    def _note_pace(self, step_seconds: float) -> None:
        pause, usual, self._pause = self._pause, _history.step_seconds, None
        if pause is None:
            _history.step_seconds = step_seconds
        elif usual and step_seconds > max(2 * usual, usual + _NOTICEABLE):
            first = f"the first step took {step_seconds:.1f} s, where others took {usual:.2g} s"
            whole = f"so training paused for {pause + step_seconds - usual:.1f} s in all"
            session.commits().tell(Notice(f"{first}, {whole}"))

    def _plan_commit(self, least_interval: float) -> None:
        now, rollbacks = time.monotonic(), _history.rollbacks
        apart = (now - _history.began_at) / rollbacks if rollbacks else math.inf
        wanted = session.settings().commit_interval
        self._commit_at = _history.committed_at + choose_interval(
            wanted, _history.commit_seconds, apart
        )
        self._may_commit_at = now + least_interval

    def settle(self) -> Verdict | None:
        """The result of the vote that is under way, if there is one."""
        handle, self._pending = self._pending, None
        return None if handle is None else _read(session.queue.wait(handle))

    def restart(self) -> None:
        """After `join()`, which ranks have reached after different numbers of votes."""
        self.settle()
        self.countdown = self._stride = 1
        self._waits = False

    def finish(self) -> bool:
        """This rank has finished training. Returns whether the job must regroup all the same."""
        self.settle()
        return False

    def gather(self) -> bool:
        """Whether all ranks have stopped for the resize."""
        return True

    def are_all_exiting(self) -> bool:
        return are_all_ending(session.settings().heartbeat_timeout)


class PromptPacer(Pacer):
    """For sharded state. No rank can commit that alone, so a stop must not wait for many steps."""

    _longest_stride = 1


class LoosePacer(Pacer):
    """For ranks that take equally many steps, but may drift up to a second apart."""

    _period = 0.5
    _longest_stride = 256
    _slow_step = 2.0


class FreePacer(Pacer):
    """For ranks that do not wait for each other, and so are at different steps.

    One vote is always under way. A rank casts the next only when it has seen the last one end.
    """

    # A verdict to regroup that has been read, and not yet acted on.
    _seen: Verdict | None = None

    def sees_regroup(self) -> bool:
        """If so, other ranks may have stopped already, and this one stops after its step."""
        if self._pending is not None and session.queue.poll(self._pending):
            verdict = self.settle()
            self._seen = verdict if verdict and verdict.regroup else None
        return self._seen is not None

    def settle(self) -> Verdict | None:
        seen, self._seen = self._seen, None
        return seen or super().settle()

    def vote(self, changes: int = 0) -> Verdict | None:
        now, self.countdown = time.monotonic(), 1
        is_due, regroup, self._seen = now >= self._commit_at, self.sees_regroup(), None
        if self._pending is None and not regroup and now >= self._voted_at + self._period:
            self._voted_at = now
            self._cast(is_training=True)
        return Verdict(regroup, is_due, 0) if regroup or is_due else None

    def finish(self) -> bool:
        """A rank that has finished goes on voting until all have."""
        verdict = self.settle()
        while not (verdict and (verdict.regroup or not verdict.step_seconds)):
            self._cast(is_training=False)
            verdict = self.settle()
        return bool(verdict.regroup and verdict.step_seconds)

    def gather(self) -> bool:
        """A rank that has not seen the verdict may be waiting in a script's own collective."""
        return meet_in_time("elastic resize")

    def are_all_exiting(self) -> bool:
        """The others may yet cast votes that lack this rank, and then exit too."""
        return meet_in_time("exit from elastic.run")

    def _cast(self, is_training: bool) -> None:
        ballot = Verdict(_wants_to_regroup(), 0, is_training)
        self._pending = _submit(ballot, "elastic step", blocking=False)


class ReplicaPacer(FreePacer):
    """For groups of ranks that keep in step among themselves, and so must stop together."""

    # Votes cross the slow links.
    _period = 0.5

    def __init__(self, note_step: Callable[[], None], does_any: Callable[[bool], bool]) -> None:
        super().__init__()
        self._note_step, self._does_any = note_step, does_any

    def vote(self, changes: int = 0) -> Verdict | None:
        self._note_step()
        if session.has_aborted():  # The others are waiting, so the next vote should fail now.
            self._voted_at = -math.inf
        verdict = super().vote() or _NOTHING
        verdict = verdict._replace(regroup=self._does_any(bool(verdict.regroup)))
        return verdict if verdict.regroup or verdict.commit else None


def must_regroup() -> bool:
    ballot = Verdict(_wants_to_regroup(), 0, 0)
    return bool(_read(_submit(ballot, "elastic check", blocking=True)).regroup)


def meet_in_time(name: str) -> bool:
    """False if some rank has not come within the heartbeat timeout."""
    handle = meet(name, blocking=False)
    deadline = time.monotonic() + session.settings().heartbeat_timeout
    while not session.queue.poll(handle):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    session.queue.wait(handle)
    return True


def _wants_to_regroup() -> bool:
    return session.is_asked_to_regroup() or termination.is_requested


def _read(result: Any) -> Verdict:
    """Nothing can be committed or resized without a rank that is in `join()`."""
    verdict = Verdict(*result.tolist())
    if int(verdict.root_changes) & ~int(verdict.other_changes) and session.size() > 1:
        verdict = verdict._replace(commit=1)
    return verdict if verdict.absence < 0 else Verdict(0, 0, verdict.step_seconds)


def _submit(ballot: Verdict, name: str, blocking: bool) -> Any:
    data = np.array(ballot, dtype=np.float64)
    return session.queue.allreduce(data, data, Max, 1.0, 1.0, name, None, None, blocking)
