"""Decides the ranks' shares of a batch from their working times. This is pure logic.

Every rank runs it on the same figures, and must get the same result on any processor. So it has no
floating-point sum whose order NumPy may choose.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Counts = NDArray[np.int64]


class _Rule(NamedTuple):
    """Shares change if that would have sped up nine in ten of the last windows by this factor."""

    windows: int
    speed_up: float


_HISTORY = 20
# Ranks that take turns on a core can differ twofold for a while, which is no reason to move.
_FROM_EQUAL = _Rule(3, 2.0), _Rule(_HISTORY, 1.15)
_FROM_UNEQUAL = _Rule(3, 1.25), _Rule(_HISTORY, 1.08)
# Equal shares are preferred while the best ones are faster by less than this.
_EQUAL_BONUS = 1.08


def equal_shares(batch_size: int, size: int) -> list[int]:
    return [batch_size * (rank + 1) // size - batch_size * rank // size for rank in range(size)]


class Balancer:
    def __init__(self, batch_size: int, size: int, least: int, most: int) -> None:
        self._batch_size, self._least, self._most = batch_size, least, most
        self._equal = self._shares = np.array(equal_shares(batch_size, size))
        # For each, the ranks' seconds per sample, and the seconds that no share has an effect on.
        self._windows: deque[tuple[Times, float]] = deque(maxlen=_HISTORY)

    def observe(self, work: Times, step_seconds: float) -> list[int] | None:
        """Takes each rank's working time in a typical step of a window. Returns any new shares."""
        costs, longest = work / self._shares, float(work.max())
        rest = max(0.0, step_seconds - longest)
        self._windows.append((costs, rest))
        rules = _FROM_UNEQUAL
        if self._shares is self._equal:
            rules, ideal = _FROM_EQUAL, self._batch_size / math.fsum((1 / costs).tolist())
            possible = (rest + longest) / (rest + ideal)
        else:
            possible = math.inf
        for rule in rules:
            is_due = len(self._windows) >= rule.windows and possible >= rule.speed_up
            if is_due and (shares := self._propose(rule)) is not None:
                self._shares = shares
                self._windows.clear()
                return [int(each) for each in shares]
        return None

    def _propose(self, rule: _Rule) -> Counts | None:
        windows = list(self._windows)[-rule.windows :]
        costs, rests = (np.array(each) for each in zip(*windows, strict=True))

        def seconds(shares: Counts) -> Times:
            result: Times = rests + (costs * shares).max(axis=1)
            return result

        best, needed = self._fastest(np.median(costs, axis=0)), rule.speed_up
        if np.median(seconds(self._equal) / seconds(best)) < _EQUAL_BONUS:
            best = self._equal
            if rule.windows == _HISTORY:
                return None if self._shares is best else best
        speed_ups = np.sort(seconds(self._shares) / seconds(best))
        return best if speed_ups[rule.windows // 10] >= needed else None

    def _fastest(self, costs: Times) -> Counts:
        """Searches for the longest time in which the ranks get through no more than the batch."""

        def within(seconds: float) -> Counts:
            return np.clip(seconds / costs, self._least, self._most).astype(np.int64)

        low, high = 0.0, float(costs.max()) * self._most
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (low, middle) if within(middle).sum() > self._batch_size else (middle, high)
        shares = within(low)
        while missing := self._batch_size - int(shares.sum()):
            soonest = np.argsort(costs * (shares + 1), kind="stable")
            shares[soonest[shares[soonest] < self._most][:missing]] += 1
        return shares
