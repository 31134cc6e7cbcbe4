"""`elastic.run`: calls the training function again after each fault or resize."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, Self, TypeVar, cast

from shoal._collectives import naming, session, timeline
from shoal._collectives.meeting import meet
from shoal._collectives.objects import allgather_object
from shoal._collectives.uneven import after_join
from shoal._decentralized.resizing import Resizer, WindowStanding
from shoal._elastic import termination
from shoal._elastic.replicas import Diverged
from shoal._elastic.resume import Standing
from shoal._elastic.state import ResizeAfterCommit, Resumed, State
from shoal.runtime.base.errors import HostsUpdatedInterrupt, MismatchError, PeerLost, StateError
from shoal.runtime.protocol.elastic import UNFINISHED
from shoal.runtime.protocol.inspection import Recovered, describe_cause
from shoal.runtime.protocol.requests import Announcement

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=State)

# How many loops the job has finished, as far as this rank knows.
_finished_loops = 0
_is_running = False


class _Entry(NamedTuple):
    finished_loops: int
    has_ended: bool
    has_regrouped: bool
    windows: WindowStanding


def run(func: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Decorates `func(state, ...)`, which must be able to start from any commit of `state`."""

    @functools.wraps(func)
    def wrapper(state: S, *args: P.args, **kwargs: P.kwargs) -> R:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be a State, not {type(state).__name__}")
        with Loop(state) as loop:
            while loop.resume():
                try:
                    try:
                        result, exits = func(state, *args, **kwargs), False
                    except SystemExit as request:
                        # A rank that exits alone has failed, whatever its status.
                        exits = request.code in (None, 0) and loop.are_all_exiting()
                        if not exits:
                            raise
                    loop.finish()
                except Exception as error:
                    loop.recover(error)
        if exits:
            raise SystemExit(0)
        return result

    return cast(Callable[Concatenate[S, P], R], wrapper)


def is_running() -> bool:
    return _is_running


def has_begun() -> bool:
    """Whether the ranks may be others than those that the script set itself up for."""
    return _is_running or _finished_loops > 0


class Loop:
    """The steps of `run`, for a caller that cannot put its training into one function.

    Inside `with`, train for as long as `resume` returns True. Call `finish` when training is done,
    and give `recover` any exception from training or from `finish`.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._standing = Standing(is_ahead=_finished_loops > 0)
        self._resizer = Resizer()
        self._rewind_names = naming.mark()
        self._must_join = session.is_late()
        self._has_been_interrupted = False
        # Whether this rank has made its last commit, and whether it knows that all have.
        self._has_ended = self._is_finished = False
        self._entered = contextlib.ExitStack()
        self._is_training = False

    def __enter__(self) -> Self:
        global _is_running
        if _is_running:
            raise RuntimeError("elastic.run cannot be nested")
        _refuse_a_rigid_group()
        session.report("entered")
        self._state._note_entry()
        if session.is_elastic() or session.settings().state_dir:
            self._entered.enter_context(termination.deferred())
        after_join.append(self._state._note_join)
        _is_running = True
        return self

    def __exit__(self, *_: object) -> None:
        global _is_running
        with self._entered:
            self._close_rescue(is_leaving=True)
            self._state._note_end()
            _is_running = False
            after_join.pop()

    def resume(self) -> bool:
        """Waits until the state is ready to train from. False once the job has finished."""
        global _finished_loops
        while not self._is_finished:
            if self._has_been_interrupted:
                self._exit_unless_wanted()
            try:
                if self._attempt():
                    return True
                self._is_finished = True
            except Exception as error:
                self.recover(error)
        _finished_loops += 1
        session.report("finished")
        return False

    def finish(self) -> None:
        """Makes the last commit, and waits for all ranks."""
        self._state._finish()
        self._has_ended = True
        meet("the end of elastic.run")
        self._is_finished = True

    def are_all_exiting(self) -> bool:
        """Ask this when training wants to exit. If so, that counts as done."""
        assert self._state._pacer
        return self._state._pacer.are_all_exiting()

    def recover(self, error: Exception) -> None:
        """Raises the error, unless it is a fault or a resize that `resume` can get over."""
        pacer = self._state._pacer if self._is_training else None
        try:
            if isinstance(error, ResizeAfterCommit) and pacer and pacer.gather():
                self._resizer.hand_over()
                self._state._hand_over()
        except Exception as later:
            error = later
        self._is_training = False
        if isinstance(error, MismatchError | StateError):
            session.report("erred")
            raise error
        if failure := session.engine_failure():  # Such as a lack of memory.
            raise failure
        # The flag tells, and not the type, which other libraries may have changed on the way.
        is_fault = session.has_aborted() and (session.is_elastic() or termination.is_requested)
        if not (is_fault or isinstance(error, HostsUpdatedInterrupt)):
            raise error
        has_faulted = not isinstance(error, ResizeAfterCommit)
        wants_rollback = has_faulted and isinstance(error, HostsUpdatedInterrupt)
        reason = "the ranks differed" if isinstance(error, Diverged) else "the script asked for it"
        self._state._note_interruption(reason if wants_rollback else "")
        if self._state._rescue and has_faulted:
            self._state._rescue.note_fault()
        wants_rollback |= self._standing.wants_rollback
        self._standing = self._standing._replace(
            has_faulted=has_faulted, wants_rollback=wants_rollback
        )
        self._must_join = self._has_been_interrupted = True

    def _exit_unless_wanted(self) -> None:
        if termination.is_requested or not session.is_elastic():
            with contextlib.suppress(PeerLost):
                termination.hurry_snapshots()
            raise SystemExit(UNFINISHED)

    def _attempt(self) -> bool:
        left_at = time.monotonic()
        if (self._must_join and not self._rendezvous()) or not (entries := self._enter()):
            return False
        # A rank that finished its last loop only after the fault has regrouped in that one.
        if has_regrouped := any(each.has_regrouped for each in entries):
            self._rewind_names()
            self._resizer.begin([each.windows for each in entries])
        self._resume_state(left_at if has_regrouped else None)
        self._start_training()
        return True

    def _rendezvous(self) -> bool:
        """False if the others have left the last barrier, and gone on to exit."""
        try:
            with timeline.span("elastic", "REGROUP"):
                session.rendezvous()
        except PeerLost:
            if self._has_ended:
                return False
            raise
        self._close_rescue(is_leaving=False)
        return True

    def _enter(self) -> list[_Entry] | None:
        """None if others have finished. A fault in the last barrier may let only some through."""
        global _finished_loops
        windows = self._resizer.standing(self._standing.is_survivor or self._standing.is_ahead)
        while True:
            own = _Entry(_finished_loops, self._has_ended, self._must_join, windows)
            entries = allgather_object(own, "elastic entry")
            most = max(each.finished_loops for each in entries)
            if self._has_ended and _finished_loops < most:
                return None
            if not any(each.has_ended and each.finished_loops < most for each in entries):
                _finished_loops = most
                return entries

    def _resume_state(self, left_at: float | None) -> None:
        state, own, joined_at = self._state, self._standing, time.monotonic()
        self._has_ended, state._pacer = False, state._new_pacer()
        has_trained = own.is_survivor or own.is_ahead
        with timeline.span("elastic", "TRANSFER"):
            load = state._fetch(own, has_regrouped=left_at is not None)
        fetched_at, committed_at = time.monotonic(), state._committed_at
        with timeline.span("elastic", "RESTORE"):
            resumed = load()
        state._committed_at = time.monotonic()
        if left_at:
            self._resizer.reopen(has_trained)
        elif not has_trained:
            self._resizer.refill()
        self._standing = Standing(is_survivor=True)
        state._owes_report = True
        state._report_state()
        state._pacer.note_resumption(not own.is_survivor, resumed.has_rolled_back)
        if left_at and session.rank() == 0:
            times = (joined_at - left_at, fetched_at - joined_at, time.monotonic() - fetched_at)
            rolled_back = (
                left_at - committed_at if resumed.has_rolled_back and committed_at else 0.0
            )
            state._pacer.note_pause(sum(times))
            _announce(own.has_faulted, resumed, times, rolled_back)

    def _start_training(self) -> None:
        self._is_training = True
        self._state._rescue = rescue = self._state._new_rescue()
        if rescue:
            session.on_urgency.append(rescue.hurry)
            if session.is_urged() or termination.is_requested:
                rescue.hurry()

    def _close_rescue(self, is_leaving: bool) -> None:
        """It stays until the job has regrouped, which may take long."""
        state = self._state
        if rescue := state._rescue:
            session.on_urgency.remove(rescue.hurry)
            state._rescue = None
            rescue.close(is_leaving)
            state._committed_at = max(state._committed_at, rescue.committed_at)


def _refuse_a_rigid_group() -> None:
    dist = sys.modules.get("torch.distributed")
    if not (session.is_elastic() and dist and dist.is_available() and dist.is_initialized()):
        return
    backend = dist.get_backend_config()
    if "gloo" in backend or "nccl" in backend:
        if session.is_initialized():
            session.report("erred")  # No restart would cure it.
        raise RuntimeError(
            f"elastic.run cannot resize a process group on {backend}; "
            'in an elastic job, call init_process_group("shoal")'
        )


def _announce(
    has_faulted: bool, resumed: Resumed, times: tuple[float, float, float], rolled_back: float
) -> None:
    phases = "regroup {:.3f} s, transfer {:.3f} s, restore {:.3f} s".format(*times)
    cause, drained = session.cause_of_generation()
    # A drain that cannot wait for the end of the step rolls back too.
    cause = "fault" if has_faulted and cause != "drain" else cause
    recovered = Recovered(cause, session.size(), *times, rolled_back, drained)
    ranks = f"{session.size()} rank{'s' * (session.size() > 1)}"
    what = f"training on {ranks} after {describe_cause(cause, drained)}"
    text = f"{what}{', ' * bool(resumed.origin)}{resumed.origin}: {phases}"
    session.commits().announce(Announcement(recovered, text))
