"""Waiting for requests, alone or in groups."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

from shoal._collectives import session
from shoal.runtime.base.errors import HorovodInternalError

# Each has its members, and the results so far.
_groups: dict[int, tuple[list[int], list[Any], Callable[[list[Any]], Any]]] = {}
# Far above the core's handles.
_numbers = itertools.count(1 << 62)
# Well below the limit on requests in flight, and enough for fusion.
_BATCH = 4096
# Some thirty years. The core's clock overflows at ten times that.
_LONGEST_WAIT = 1e9


def group(handles: Iterable[int], finish: Callable[[list[Any]], Any] = tuple) -> int:
    """One handle for several. If starting one fails, those before it are left to finish."""
    started, number = list(handles), next(_numbers)
    _groups[number] = started, [], finish
    return number


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once. An unknown handle raises ValueError."""
    if handle in _groups:
        started, results, _ = _groups[handle]
        return all(map(poll, started[len(results) :]))
    return session.queue.poll(handle)


def finishes_by(handle: int, deadline: float) -> bool:
    """Waits until that `time.monotonic()` at most, and does not use the handle up."""
    if handle in _groups:
        started, results, _ = _groups[handle]
        return all(finishes_by(each, deadline) for each in started[len(results) :])
    seconds = min(max(0.0, deadline - time.monotonic()), _LONGEST_WAIT)
    return session.queue.finishes_within(handle, seconds)


def wait(handle: int) -> Any:
    """Waits, uses the handle up and returns the result. An unknown handle raises ValueError."""
    if handle not in _groups:
        return session.queue.wait(handle)
    started, results, finish = _groups[handle]
    for each in started[len(results) :]:
        try:
            results.append(wait(each))
        except Exception as error:  # It is raised when nothing is in flight any more.
            results.append(error)
    _groups.pop(handle, None)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return finish(results)


def wait_for_all(handles: Iterable[int]) -> list[Any]:
    results: list[Any] = wait(group(handles, list))
    return results


def run_all(tensors: dict[str, Any], start: Callable[[Any, str], int]) -> None:
    """Starts a request on each, with its name, and waits for them."""
    names = sorted(tensors)
    for first in range(0, len(names), _BATCH):
        started = []
        try:
            for name in names[first : first + _BATCH]:
                started.append(start(tensors[name], name))
        finally:
            wait_for_all(started)


def abandon(handle: int) -> None:
    """Waits if the request is of this generation, and ignores how it ends."""
    with contextlib.suppress(HorovodInternalError, ValueError):
        wait(handle)


def synchronize(handle: int) -> Any:
    """As `wait`, but returns None for a handle that is unknown or used up, as Horovod does."""
    return wait(handle) if session.queue.knows(handle) or handle in _groups else None


session.after_shutdown.append(_groups.clear)
session.after_rendezvous.append(_groups.clear)
