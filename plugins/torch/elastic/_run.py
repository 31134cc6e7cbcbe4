"""`elastic.run`: calls the training function again after each fault or resize."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from shoal._collectives import session, timeline
from shoal._collectives.meeting import meet
from shoal._collectives.objects import allgather_object
from shoal._collectives.uneven import after_join
from shoal._decentralized.resizing import Resizer
from shoal.runtime.base.errors import HostsUpdatedInterrupt, MismatchError, PeerLost, StateError
from shoal.runtime.protocol.elastic import UNFINISHED
from shoal.runtime.protocol.inspection import Recovered, describe_cause
from shoal.runtime.protocol.stdio import Notice
from shoal.torch._optimizers.hooks import forget_communication, mark_names
from shoal.torch.elastic import _restart, _termination
from shoal.torch.elastic._base import ResizeAfterCommit, State
from shoal.torch.elastic._votes import meet_in_time

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S", bound=State)

# How many calls of such functions the job has finished, as far as this rank knows.
_finished_calls = 0
_is_running = False


def run(func: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Decorates `func(state, ...)`, which must be able to start from any commit of `state`."""

    @functools.wraps(func)
    def wrapper(state: S, *args: P.args, **kwargs: P.kwargs) -> R:
        global _is_running
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be a State, not {type(state).__name__}")
        if _is_running:
            raise RuntimeError("elastic.run cannot be nested")
        can_resume = session.is_elastic() or session.settings().state_dir
        _is_running = True
        after_join.append(state._note_join)
        try:
            with _termination.deferred() if can_resume else contextlib.nullcontext():
                result: R = _Call(state, lambda: func(state, *args, **kwargs)).complete()
        finally:
            _is_running, state._pacer = False, None
            after_join.pop()
        return result

    return cast(Callable[Concatenate[S, P], R], wrapper)


class _Call:
    def __init__(self, state: State, train: Callable[[], Any]) -> None:
        self._state = state
        self._train = train
        # After an earlier call, the live state is newer than any commit.
        self._is_ahead = _finished_calls > 0
        self._resizer = Resizer()
        self._rewind_names = mark_names()
        self._is_survivor = False
        self._has_faulted = False
        # Gives what the function returned, or exits as it wanted to.
        self._ending: Callable[[], Any] | None = None

    def complete(self) -> Any:
        global _finished_calls
        session.report("entered")
        must_join = session.is_late()
        while not self._attempt(must_join):
            if _termination.is_requested or not session.is_elastic():
                with contextlib.suppress(PeerLost):
                    _termination.hurry_snapshots()
                raise SystemExit(UNFINISHED)
            must_join = True
        _finished_calls += 1
        session.report("finished")
        assert self._ending
        return self._ending()

    def _attempt(self, must_join: bool) -> bool:
        started = time.monotonic()
        must_restart = must_join and self._state._is_bound_to_ranks()
        if must_join and not self._rendezvous(must_restart):
            return True
        try:
            if not self._have_others_finished():
                if must_restart:
                    _restart.restart()
                self._resume(started if must_join else None)
                with self._ready_to_rescue():
                    self._train_to_the_end()
        except HostsUpdatedInterrupt as interrupt:
            self._has_faulted = not isinstance(interrupt, ResizeAfterCommit)
        except (MismatchError, StateError):
            session.report("erred")
            raise
        except Exception:
            # The flag tells, and not the type, which other libraries may have changed on the way.
            can_go_on = session.is_elastic() or _termination.is_requested
            if not (can_go_on and session.has_aborted()):
                raise
            self._has_faulted = True
        else:
            return True
        return False

    @contextlib.contextmanager
    def _ready_to_rescue(self) -> Iterator[None]:
        if not (rescue := self._state._new_rescue()):
            yield
            return
        self._state._rescue = rescue
        session.on_urgency.append(rescue.hurry)
        try:
            if session.is_urged() or _termination.is_requested:
                rescue.hurry()
            yield
        except Exception:
            if session.has_aborted():
                rescue.note_fault()
            raise
        finally:
            session.on_urgency.remove(rescue.hurry)
            self._state._rescue = None
            rescue.close()

    def _rendezvous(self, must_restart: bool) -> bool:
        """False if the others have left the last barrier, and gone on to exit."""
        if must_restart and not self._ending and _restart.is_wanted_again():
            _restart.restart()
        try:
            with timeline.span("elastic", "REGROUP"):
                session.rendezvous()
        except PeerLost:
            if self._ending:
                return False
            raise
        forget_communication()
        self._rewind_names()
        return True

    def _have_others_finished(self) -> bool:
        """A fault in the last barrier may have let only some ranks through."""
        global _finished_calls
        while True:
            ranks = allgather_object((_finished_calls, bool(self._ending)), "elastic entry")
            most = max(calls for calls, _ in ranks)
            if self._ending and _finished_calls < most:
                return True
            if not any(has_ended and calls < most for calls, has_ended in ranks):
                _finished_calls = most
                return False

    def _resume(self, left_at: float | None) -> None:
        state, joined_at = self._state, time.monotonic()
        self._ending, state._pacer = None, state._new_pacer()
        has_trained = self._is_survivor or self._is_ahead
        if left_at:
            self._resizer.begin(has_trained)
        with timeline.span("elastic", "TRANSFER"):
            state._fetch(self._is_ahead, has_regrouped=left_at is not None)
        fetched_at = time.monotonic()
        committed_at = state._committed_at
        with timeline.span("elastic", "RESTORE"):
            state._resume(self._is_survivor, self._has_faulted)
        state._committed_at = time.monotonic()
        if left_at:
            self._resizer.reopen(has_trained)
        elif not has_trained:
            self._resizer.refill()
        self._is_ahead, self._is_survivor = False, True
        session.report("synced")
        if left_at and session.rank() == 0:
            times = (joined_at - left_at, fetched_at - joined_at, time.monotonic() - fetched_at)
            phases = "regroup {:.3f} s, transfer {:.3f} s, restore {:.3f} s".format(*times)
            cause, drained = session.cause_of_generation()
            # A drain that cannot wait for the end of the step rolls back too.
            cause = "fault" if self._has_faulted and cause != "drain" else cause
            rolled_back = left_at - committed_at if self._has_faulted and committed_at else 0.0
            session.commits().tell(Recovered(cause, session.size(), *times, rolled_back, drained))
            what = f"training on {session.size()} ranks after {describe_cause(cause, drained)}"
            session.commits().tell(Notice(f"{what}: {phases}"))

    def _train_to_the_end(self) -> None:
        try:
            ending = self._train_until_it_returns()
            self._state._finish()
        except ResizeAfterCommit:
            if not self._state._pacer or self._state._pacer.gather():
                self._resizer.hand_over()
            raise
        self._ending = ending
        meet("the end of elastic.run")

    def _train_until_it_returns(self) -> Callable[[], Any]:
        try:
            result = self._train()
        except SystemExit as request:
            # A rank that exits alone has failed, whatever its status.
            if request.code not in (None, 0) or not meet_in_time("exit from elastic.run"):
                raise
            return _exit
        return lambda: result


def _exit() -> None:
    raise SystemExit(0)
