"""A Chrome trace of this rank's requests, and of the activities that a script names."""

import atexit
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from shoal.runtime import _core

logger = logging.getLogger("shoal")

F = TypeVar("F", bound=Callable[..., Any])

is_on = False


def start(prefix: str, rank: int) -> None:
    """Only the first call counts."""
    global is_on
    if prefix and not is_on:
        os.makedirs(os.path.dirname(prefix) or ".", exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        _core.start_timeline(os.open(f"{prefix}{rank}.json", flags, 0o666))
        is_on = True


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
