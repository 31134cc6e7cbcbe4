"""Times the part of a rank's step that grows with its share, less its waits for other ranks."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from shoal._collectives import session

# A rank that spends this much of a step waiting for loader workers is held back by them.
_STARVED = 0.2
# Seconds in which a rank with a small share forgets half of how slow its loader workers were. That
# grows each time that they prove to be still slow.
_HALF_LIFE, _BACKOFF = 10.0, 4
_MARGIN = 1.25


class _Supply:
    """Remembers the seconds per sample at which the loader workers last held this rank back.

    Workers that keep up cost no time, so the rank would look fast, and get more than they can load.
    """

    def __init__(self) -> None:
        self._seconds, self._half_life = 0.0, _HALF_LIFE
        self._starved = deque([0.0] * 3, maxlen=3)
        self._delivered = deque([math.inf] * 2, maxlen=2)

    def update(self, starved: float, delivered: float, seconds_small: float) -> float:
        """`starved` is the rank's time if it waited for them, or 0, and `delivered` the step's."""
        self._starved.append(starved)
        self._delivered.append(delivered)
        # One window says little, since the loader's queue fills and drains.
        if starved and (lasting := statistics.median(self._starved)) >= self._seconds:
            if lasting > _MARGIN * self._seconds > 0:
                self._half_life *= _BACKOFF
            self._seconds = lasting
        elif self._seconds > _MARGIN * max(self._delivered):
            self._seconds, self._half_life = 0.0, _HALF_LIFE
        else:
            self._seconds *= 0.5 ** (seconds_small / self._half_life)
        return min(self._seconds, delivered)


class WorkClock:
    def __init__(self) -> None:
        self.has_loader_workers = False
        self.wait_for_gpu: Callable[[], object] | None = None
        # Under DistributedDataParallel, these add a hook to the first and to the last gradient.
        self.add_hooks: Sequence[Callable[[Callable[[Any], None]], Any]] = ()
        self._work: list[float] = []
        self._loading = self._started = self._waited_before = 0.0
        self._loading_in_all = 0.0
        self._hooks: list[Any] = []
        self._end: tuple[float, float] | None = None
        self._supply = _Supply()

    def start(self) -> None:
        self.cancel()
        self._started, self._waited_before, self._loading = self._now(), session.waited(), 0.0

    def note_loading(self, seconds: float) -> None:
        if self.has_loader_workers:
            self._loading += seconds

    def before_last_pass(self) -> None:
        """DDP waits on another thread while backward goes on, and once more before that returns.

        So waits count only up to the first gradient, and time up to the last.
        """
        self._hooks = [add(self._note_gradient) for add in self.add_hooks]

    def stop(self) -> None:
        ended, waited = self._end or (self._now(), session.waited())
        self.cancel()
        self._work.append(ended - self._started - (waited - self._waited_before) - self._loading)
        self._loading_in_all += self._loading

    def cancel(self) -> None:
        self._end = None
        while self._hooks:
            self._hooks.pop().remove()

    def read(self, share: int, is_small: bool, step_seconds: float, seconds: float) -> float:
        """The time in a typical step of the last `seconds`, or 0 if none was timed."""
        if not self._work:
            return 0.0
        # Loader workers deliver in bursts, which a median would miss.
        loading = self._loading_in_all / len(self._work)
        work = max(1e-6, statistics.median_low(self._work)) + loading
        self._work, self._loading_in_all = [], 0.0
        starved = work / share if loading > _STARVED * step_seconds else 0.0
        supply = self._supply.update(starved, step_seconds / share, seconds * is_small)
        return max(work, supply * share)

    def _note_gradient(self, _: object) -> None:
        self._end = self._now(), self._end[1] if self._end else session.waited()

    def _now(self) -> float:
        if self.wait_for_gpu:
            self.wait_for_gpu()
        return time.perf_counter()
