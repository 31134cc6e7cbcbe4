"""Cuts each global batch into the ranks' micro-batches, and lets the ranks agree on their shares.

A loader reads ahead, and on each rank by another number of steps. So new shares begin at the first
step that no rank has cut yet, and nothing that has been loaded is thrown away.
"""

import itertools
import math
import threading
import time
from collections.abc import Sequence

import numpy as np

from shoal._collectives import session, uneven
from shoal._collectives.background import Task, result_of
from shoal._collectives.ops import Max
from shoal._data.balancing import Balancer, Times, equal_shares
from shoal._data.work_clock import WorkClock

# The ranks compare their times after each window of steps. A shorter one reacts sooner, and costs
# more: one small allreduce each.
_WINDOW_SECONDS = 0.2
_SECONDS_PER_RANK = 0.001
_FEWEST_STEPS, _MOST_STEPS = 3, 512
_TIMED_STEPS = 5
# While steps are shorter than this and no rank takes twice as long as another, windows are longer.
_QUICK_STEP, _CALM_STRETCH = 0.005, 4

# An epoch, and how many of its samples come before.
Place = tuple[int, int]

_VOTE = "batch shares"
_generations = 0


class Dealer:
    """Good for as long as `is_current`. All ranks call `set_rules` and `begin_step` together."""

    def __init__(self, batch_size: int, cap: int) -> None:
        self.clock = WorkClock()
        self.batch_size, self.cap = batch_size, cap
        self.rank, self.size = session.rank(), session.size()
        self._era = _generations, uneven.calls
        self._equal = tuple(equal_shares(batch_size, self.size))
        self._is_padded = False
        self._limits: tuple[int, int] | None = None
        self._balancer: Balancer | None = None
        # The end of the furthest step that has been cut. A loader may do that on another thread.
        self._horizon: Place = (0, 0)
        self._lock = threading.Lock()
        self._loader_workers = 0
        self._is_loader_known = False
        self._slack = 0
        # With slack: the vote under way, and the most samples that the loader has been ahead by.
        self._vote: Task[Times] | None = None
        self._lead, self._is_vote_stale = 0, False
        self._start_afresh()

    @property
    def is_current(self) -> bool:
        return self._era == (_generations, uneven.calls)

    def set_rules(self, is_padded: bool, limits: tuple[int, int] | None, slack: int = 0) -> None:
        """`limits` are the smallest and the largest share, or None to keep shares equal.

        With `slack`, a window has so many steps, and its vote is read at the end of the next. So
        ranks that are less far apart never wait for each other.
        """
        self._slack = slack
        if (is_padded, limits) != (self._is_padded, self._limits):
            self._is_padded, self._limits = is_padded, limits
            self._balancer = Balancer(self.batch_size, self.size, *limits) if limits else None
            self._start_afresh()
        session.report_share(self._shares[1][self.rank] / self.batch_size)

    def set_loader(self, workers: int, is_known: bool) -> None:
        """One that is not known to ask the sampler may hold batches that were cut long ago."""
        self._loader_workers, self._is_loader_known = workers, is_known
        self.clock.has_loader_workers = workers > 0

    def cut(self, place: Place, count: int) -> Sequence[range]:
        """This rank's micro-batches, as offsets in the step's `count` samples. Padding is empty."""
        is_new = place >= self._change_at
        if count == self.batch_size:
            return self._pieces[is_new]
        return self._cut(self._shares[is_new], count)

    def cut_for_loader(self, place: Place, count: int) -> Sequence[range]:
        with self._lock:
            self._horizon = max(self._horizon, (place[0], place[1] + count))
            return self.cut(place, count)

    def count_passes(self, place: Place, end: int) -> int:
        """This rank's micro-batches from `place` to position `end`."""
        epoch, start = place
        full, left = divmod(max(0, end - start), self.batch_size)
        change = {-1: 0, 0: self._change_at[1], 1: end}[int(np.sign(self._change_at[0] - epoch))]
        before = min(full, max(0, -((start - change) // self.batch_size)))
        last = self.cut((epoch, end - left), left) if left else ()
        return before * len(self._pieces[0]) + (full - before) * len(self._pieces[1]) + len(last)

    def bounds(self, place: Place, count: int) -> list[int]:
        """Where each rank's share begins, and the last one ends."""
        return self._bounds(self._shares[place >= self._change_at], count)

    def begin_step(self, place: Place) -> bool:
        """Returns whether to time this step."""
        if not self._balancer or place < self._change_at:
            return False
        if self._slack and self._horizon[0] == place[0]:
            self._lead = max(self._lead, self._horizon[1] - place[1])
        if not self._steps_left:
            self._end_window(place)
            if place < self._change_at:
                return False
        if self._steps_left == self._window:
            self._window_began, self._horizon_then = time.perf_counter(), self._horizon
        self._steps_left -= 1
        return self._steps_left % self._stride == 0

    def _start_afresh(self) -> None:
        # Before `_change_at`, and from there on.
        self._shares = self._equal, self._equal
        self._pieces = (self._cut(self._equal, self.batch_size),) * 2
        self._change_at: Place = (0, 0)
        self._plan_window(_FEWEST_STEPS)

    def _plan_window(self, steps: int) -> None:
        self._window = self._steps_left = steps
        self._stride = 1 if self._loader_workers else max(1, steps // _TIMED_STEPS)

    def _end_window(self, place: Place) -> None:
        assert self._balancer
        seconds, share = time.perf_counter() - self._window_began, self._shares[1][self.rank]
        step_seconds, is_small = seconds / self._window, share < self._equal[self.rank]
        work = self.clock.read(share, is_small, step_seconds, seconds)
        wish = (_WINDOW_SECONDS + _SECONDS_PER_RANK * self.size) / step_seconds
        wish = max(_FEWEST_STEPS, 2 * self._loader_workers, min(math.ceil(wish), _MOST_STEPS))
        with self._lock:
            epoch, horizon = max(self._horizon, place)
            is_followed = self._is_loader_known or self._horizon > self._horizon_then
            # A time of 0 vetoes any change. A rank in `join()` gives that too.
            votes = np.zeros(3 + self.size)
            votes[:3] = step_seconds, wish, horizon
            votes[3 + self.rank] = work if is_followed and epoch == place[0] else 0
            if self._slack:
                votes = self._swap_votes(votes, place)
            else:
                session.queue.allreduce(votes, votes, Max, 1.0, 1.0, _VOTE, None, None, True)
            (step_seconds, wish, horizon), times = votes[:3].tolist(), votes[3:]
            if times.all() and (shares := self._balancer.observe(times, step_seconds)):
                if self._horizon > (place[0], horizon):
                    raise RuntimeError("the loader reads ever further ahead; give balance=False")
                self._is_vote_stale = True  # Its times are those of the old shares.
                self._shares = self._shares[1], tuple(shares)
                self._pieces = self._pieces[1], self._cut(self._shares[1], self.batch_size)
                self._change_at = place[0], int(horizon)
                session.report_share(shares[self.rank] / self.batch_size)
        is_calm = step_seconds < _QUICK_STEP and times.max() <= 2 * times.min()
        self._plan_window(max(self._slack, int(wish) * (_CALM_STRETCH if is_calm else 1), 1))

    def _swap_votes(self, votes: Times, place: Place) -> Times:
        """Returns the last window's, with a horizon that no loader can have reached by now."""
        earlier = self._vote.wait()[0] if self._vote else np.zeros_like(votes)
        earlier[2] = place[1] + 2 * earlier[2] + self.batch_size
        earlier[3:] *= not self._is_vote_stale
        votes[2] = self._lead
        handle = session.queue.allreduce(votes, votes, Max, 1.0, 1.0, None, None, None, False)
        self._vote, self._is_vote_stale = Task(result_of(handle), is_owed=True), False
        return earlier

    def _bounds(self, shares: tuple[int, ...], count: int) -> list[int]:
        if shares == self._equal:
            return [count * rank // self.size for rank in range(self.size + 1)]
        return [count * each // self.batch_size for each in itertools.accumulate(shares, initial=0)]

    def _cut(self, shares: tuple[int, ...], count: int) -> Sequence[range]:
        bounds = self._bounds(shares, count)
        own = range(bounds[self.rank], bounds[self.rank + 1])
        largest = max(b - a for a, b in itertools.pairwise(bounds)) if self._is_padded else len(own)
        passes = math.ceil(largest / self.cap)
        edges = [own.start + len(own) * index // max(1, passes) for index in range(passes + 1)]
        return [range(a, b) for a, b in itertools.pairwise(edges)]


def _count_generation() -> None:
    global _generations
    _generations += 1


session.after_rendezvous.append(_count_generation)
