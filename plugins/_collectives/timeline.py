"""A Chrome trace of this rank's requests, and of the activities that a script names."""

import atexit
import contextlib
import functools
import itertools
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal.runtime import _core
from shoal.runtime.base.errors import HorovodInternalError
from shoal.runtime.protocol.requests import RANK_VARIABLE

logger = logging.getLogger("shoal")

F = TypeVar("F", bound=Callable[..., Any])

is_on = False
# What other modules want done when a timeline has started or stopped.
after_switching: list[Callable[[], None]] = []
# From this machine's clock to the job's.
_offset_ns = 0
_CLOCK_ROUNDS = 12


def start_as_set() -> None:
    """Only the first call counts. A host that cannot write its trace still trains."""
    settings = session.settings()
    if is_on:
        return
    try:
        if settings.timeline:
            # In an elastic job, the rank that it started with.
            rank = int(os.environ.get(RANK_VARIABLE, session.rank()))
            path = _beside_earlier_traces(f"{settings.timeline}{rank}.json")
            _start(path, rank, ends_as_json=False, marks_plans=False)
        elif settings.timeline_file not in ("", "DYNAMIC") and not session.is_late():
            path = _beside_earlier_traces(settings.timeline_file)
            start_timeline(path, settings.timeline_marks_cycles)
    except OSError as error:
        logger.error(
            "shoal: cannot write the timeline %s on %s: %s; the job goes on without it",
            path,
            socket.gethostname(),
            error.strerror,
        )


def _beside_earlier_traces(path: str) -> str:
    """A job overwrites the traces of an earlier job, but not its own."""
    is_successor = session.is_late() or session.generation() > 1
    stem, suffix = os.path.splitext(path)
    # A script that starts again keeps its process id.
    numbers = itertools.count(os.getpid())
    while is_successor and os.path.exists(path):
        path = f"{stem}.{next(numbers)}{suffix}"
    return path


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Rank 0 writes a trace there, in place of any that it was writing."""
    if session.rank() == 0:
        _start(os.fspath(file_path), 0, ends_as_json=True, marks_plans=mark_cycles)


def stop_timeline() -> None:
    """The file is then valid JSON."""
    session.rank()
    _switch_off()


def catch_up() -> None:
    """Returns once the file has every operation that has finished."""
    if is_on:
        session.queue.write_traces()


def span(row: str, activity: str) -> contextlib.AbstractContextManager[None]:
    """For Shoal's own activities."""
    return timeline_context(row, activity) if is_on else contextlib.nullcontext()


def _start(path: str, rank: int, ends_as_json: bool, marks_plans: bool) -> None:
    global is_on
    _switch_off()
    with contextlib.suppress(FileExistsError):  # If it is a file, opening says so better.
        os.makedirs(os.path.dirname(path) or ".")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    started = {"start_time_since_epoch_in_micros": time.time_ns() // 1000, "rank": rank}
    _core.start_timeline(descriptor, ends_as_json, marks_plans, os.fsencode(path))
    _core.note_in_timeline("start", json.dumps(started | {"host": socket.gethostname()}))
    _note_offset()
    is_on = True
    for callback in after_switching:
        callback()


def _switch_off() -> None:
    global is_on
    _core.stop_timeline()
    was_on, is_on = is_on, False
    for callback in after_switching if was_on else ():
        callback()


def _align_clock() -> None:
    """No rank leaves a round before all have entered it, which bounds the offset on both sides."""
    global _offset_ns
    if not session.settings().timeline:
        return
    low, high, last_entry = -math.inf, math.inf, -math.inf
    with contextlib.suppress(HorovodInternalError):  # The next collective raises it too.
        for _ in range(_CLOCK_ROUNDS):
            entry = time.time_ns() + _offset_ns
            first = allgather_object(entry, "clocks")[0]
            low, high = max(low, first - time.time_ns() - _offset_ns), min(high, first - last_entry)
            last_entry = entry
        if not low <= 0 <= high:
            _offset_ns += round((low + high) / 2)
        _note_offset()


def _note_offset() -> None:
    _core.note_in_timeline("clock", json.dumps({"offset_in_micros": _offset_ns // 1000}))


def timeline_start_activity(tensor_name: str, activity_name: str) -> bool:
    """Begins a span in that tensor's row, on this thread. False if there is no timeline."""
    _core.begin_activity(tensor_name, activity_name)
    return is_on or _complain()


def timeline_end_activity(tensor_name: str) -> bool:
    """Ends this thread's innermost span in that row."""
    _core.end_activity(tensor_name)
    return is_on or _complain()


@contextlib.contextmanager
def timeline_context(tensor_name: str, activity_name: str) -> Iterator[None]:
    timeline_start_activity(tensor_name, activity_name)
    try:
        yield
    finally:
        timeline_end_activity(tensor_name)


def traced(activities: Callable[..., list[str]]) -> Callable[[F], F]:
    """Shows a method's calls as nested spans, in the row that its object's `name` gives."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def wrapper(self: Any, *arguments: Any, **options: Any) -> Any:
            if not is_on:
                return method(self, *arguments, **options)
            with contextlib.ExitStack() as spans:
                for activity in activities(*arguments, **options):
                    spans.enter_context(timeline_context(self.name, activity))
                return method(self, *arguments, **options)

        return cast(F, wrapper)

    return decorate


@functools.cache
def _complain() -> bool:
    logger.error("shoal: there is no timeline to write to; start the job with --timeline-filename")
    return False


def _disown() -> None:
    global is_on
    is_on = False
    _core.disown_timeline()


atexit.register(_core.stop_timeline)
os.register_at_fork(after_in_child=_disown)
session.after_rendezvous.append(_align_clock)
