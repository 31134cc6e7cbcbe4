"""`join()`, for ranks that run out of data before the others."""

import contextlib
import gc
import time
import weakref
from collections.abc import Callable

import numpy as np

from shoal._collectives import session
from shoal._collectives.ops import Min
from shoal.runtime.base.errors import MismatchError
from shoal.runtime.protocol.collectives import JOIN_BEGINS, JOIN_ENDS

# Seconds between looks at the queue. The pause grows while nothing happens.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00005, 0.002

after_join: list[Callable[[], None]] = []
calls = 0
# Things that no zeros could stand in for, each with the reason.
obstacles: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def join(device: int = -1) -> int:
    """Waits until every rank has called it, and adds zeros to the others' allreduces meanwhile.

    Returns the rank that came last. `device` is accepted as in Horovod, and not needed.
    """
    global calls
    if obstacles:
        gc.collect()  # The script may be done with them.
    for reason in obstacles.values():
        raise ValueError(f"join() cannot be used, since {reason}")
    calls += 1
    stand_in, came_at = _StandIn(), time.monotonic_ns()
    stand_in.least(0, JOIN_BEGINS)
    waited = (time.monotonic_ns() - came_at) // 1000
    # Requests that this rank started earlier may still lack the last one.
    stand_in.serve_until(session.queue.is_idle)
    last = stand_in.least(waited * session.size() + session.rank(), JOIN_ENDS) % session.size()
    stand_in.serve_until(lambda: not stand_in.handles)
    for callback in after_join:
        callback()
    return last


def are_all_ending(seconds: float) -> bool:
    """Whether all ranks call it. False at once if one makes another request, or after so long.

    Only a rank in `join()` hears of requests on other nodes that lack it, so this begins as that.
    """
    try:
        if not _Leaver(seconds).least(1, JOIN_BEGINS):  # Some rank is really in `join()`.
            return False
    except _Alone:
        return False
    data = np.ones(1, np.int64)
    session.queue.allreduce(data, data, Min, 1.0, 1.0, JOIN_ENDS, None, None, True)
    return True


class _StandIn:
    def __init__(self) -> None:
        self.handles: list[int] = []
        self._queue = session.queue
        self._joins = self._queue.count_join()

    def least(self, value: int, name: str) -> int:
        data, queue = np.array([value], np.int64), self._queue
        handle = queue.allreduce(data, data, Min, 1.0, 1.0, name, None, None, False)
        self.serve_until(lambda: queue.poll(handle))
        return int(queue.wait(handle)[0])

    def serve_until(self, is_over: Callable[[], bool]) -> None:
        pause = _SHORTEST_PAUSE
        while not is_over():
            time.sleep(pause)
            self._collect()
            has_filled = self._fill()
            pause = _SHORTEST_PAUSE if has_filled else min(1.2 * pause, _LONGEST_PAUSE)

    def _collect(self) -> None:
        finished = set(filter(self._queue.poll, self.handles))
        self.handles = [each for each in self.handles if each not in finished]
        for handle in finished:
            with contextlib.suppress(MismatchError):  # Those who made the request hear of it.
                self._queue.wait(handle)

    def _fill(self) -> bool:
        missing_contributions = self._queue.missing_contributions(self._joins)
        for contribution in missing_contributions:
            with contextlib.suppress(ValueError):  # The name's last use is still finishing here.
                if work := contribution.for_engine():
                    self.handles.append(session.engines().fill(contribution, *work))
                else:
                    self.handles.append(self._queue.fill(contribution, None, None))
        return bool(missing_contributions)


class _Alone(Exception):
    pass


class _Leaver(_StandIn):
    """Gives up where a rank in `join()` would add zeros."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = time.monotonic() + seconds

    def _fill(self) -> bool:
        if self._queue.missing_contributions(self._joins) or time.monotonic() >= self._deadline:
            raise _Alone
        return False
