"""What `elastic.run` needs of any training state."""

import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shoal._collectives import session, timeline
from shoal._elastic.group import Group
from shoal._elastic.rescue import Rescue
from shoal._elastic.resume import Standing
from shoal._elastic.votes import Pacer, must_regroup
from shoal.runtime.base.errors import HostsUpdatedInterrupt


class ResizeAfterCommit(HostsUpdatedInterrupt):
    """Unlike one that a script raises, this leaves nothing to roll back."""


class Resumed(NamedTuple):
    has_rolled_back: bool
    # Where training goes on from, in words that follow a comma, if that is known.
    origin: str = ""


class State:
    """A subclass supplies `save`, `restore` and `sync`, and may supply `reset`.

    Inside `elastic.run`, all ranks must call `step_done`, `commit` and `check_host_updates`
    together. The two arguments are accepted as in Horovod, and not needed.
    """

    # The calls of `step_done` and `commit`, by which ranks that are not in step are compared.
    _steps = 0
    # Those of `step_done` alone, as commits keep them.
    _finished_steps = 0
    # Set on a node's first rank while it trains.
    _rescue: Rescue | None = None
    _is_finishing = False
    # Whether some rank has been in `join()`.
    _has_joined = False
    # Set while it resumes with the same large arrays on all ranks, which `sync` then need not send.
    _has_common_bulk = False
    # Set while it resumes with all values the same, so that `sync` need not compare them.
    _has_common_values = False
    _committed_at = 0.0
    # Set during a commit that may finish behind the next step.
    _may_lag = False
    # Whether the daemon has yet to hear that this rank has resumed.
    _owes_report = False

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []
        # Set while `elastic.run` runs with this state.
        self._pacer: Pacer | None = None

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run on the survivors of each resize: at the new size, and before `sync`."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def step_done(self) -> None:
        """Call this after each step. It commits only on a timer, or before a resize."""
        counters = vars(self)  # A subclass's __setattr__ is slower.
        counters["_steps"], counters["_finished_steps"] = self._steps + 1, self._finished_steps + 1
        if not (pacer := self._pacer):
            return
        self._end_step()
        if rescue := self._rescue:
            rescue.note_step()
        pacer.countdown -= 1
        if pacer.countdown == 0 and (verdict := pacer.vote(self._changes())):
            if verdict.commit or not self._can_resize_live():
                self._commit(may_lag=not verdict.regroup)
            if verdict.regroup:
                raise ResizeAfterCommit
        elif rescue:
            rescue.note_no_verdict()

    def commit(self) -> None:
        """Saves the state that a fault rolls back to, and then lets a pending resize happen."""
        self._steps += 1
        self._commit()
        if self._pacer and self._must_regroup():
            raise ResizeAfterCommit

    def check_host_updates(self) -> None:
        """Lets a pending resize happen, after a commit."""
        if self._pacer and self._must_regroup():
            self._commit()
            raise ResizeAfterCommit

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        pass

    def _has_reset_hooks(self) -> bool:
        """Whether the script's code runs between the transfer of a state and its `sync`."""
        kind = type(self)
        is_stock = (kind.reset, kind.on_reset) == (State.reset, State.on_reset)
        return bool(self._reset_callbacks) or not (
            is_stock and kind.sync.__module__.startswith("shoal.")
        )

    def _new_pacer(self) -> Pacer:
        return Pacer()

    def _new_rescue(self) -> Rescue | None:
        return None

    def _hand_over(self) -> None:
        """All ranks have stopped for a resize."""

    def _holds_state(self) -> bool:
        """A newcomer may train before it does. The job must not rely on it meanwhile."""
        return True

    def _report_state(self) -> None:
        if self._owes_report and self._holds_state():
            self._owes_report = False
            session.report("synced")

    def _end_step(self) -> None:
        pass

    def _are_ranks_in_step(self) -> bool:
        return self._pacer is not None

    def _can_resize_live(self) -> bool:
        """All ranks ask together whether they can spare the commit before this resize."""
        return False

    def _changes(self) -> int:
        """The attributes that this rank has changed since the last commit, one bit for each."""
        return 0

    def _note_interruption(self, wanted_rollback: str) -> None:
        """Called in the generation that has ended, with the reason if the job must roll back."""

    def _note_entry(self) -> None:
        """`elastic.run` is about to begin."""

    def _note_end(self) -> None:
        self._pacer = None

    def _note_join(self) -> None:
        self._has_joined = True
        if self._pacer:
            self._pacer.restart()

    def _must_regroup(self) -> bool:
        return must_regroup()

    def _finish(self) -> None:
        assert self._pacer
        others_go_on = self._pacer.finish()
        self._is_finishing = True
        try:
            self._commit()
        finally:
            self._is_finishing = False
        if others_go_on:
            raise ResizeAfterCommit

    def _commit(self, may_lag: bool = False) -> None:
        # Whatever `save` a subclass has, it must not see what an aborted collective has left.
        if ledger := session.ledger():
            Group().confirm() if self._are_ranks_in_step() else ledger.wait()
        started, self._may_lag = time.monotonic(), may_lag
        try:
            with timeline.span("elastic", "COMMIT"):
                self.save()
        finally:
            self._may_lag = False
        self._committed_at = time.monotonic()
        if self._pacer:
            self._pacer.note_commit(time.monotonic() - started)
            if session.place_in_node()[0] == 0:
                session.report("committed", self._progress_mark())

    def _progress_mark(self) -> int:
        """Differs between two commits if training has advanced."""
        return secrets.randbits(32)

    def _fetch(self, own: Standing, has_regrouped: bool) -> Callable[[], Resumed]:
        """Brings to this node what it needs to resume, and returns the function that does so."""

        def resume() -> Resumed:
            if own.is_survivor and own.has_faulted:
                self.restore()
            if own.is_survivor:
                self.on_reset()
            self.sync()
            return Resumed(own.has_faulted)

        return resume
