"""Carries topologies and windows from one generation of an elastic job to the next."""

from typing import Any, NamedTuple

import numpy as np

from shoal._collectives import session
from shoal._collectives.framework import dtype_name
from shoal._collectives.objects import allgather_object
from shoal._collectives.ops import Sum
from shoal._collectives.p2p import Operand
from shoal._decentralized import topology, windows
from shoal._decentralized.window import Window
from shoal.runtime import _core
from shoal.runtime.base.errors import MismatchError


class WindowStanding(NamedTuple):
    is_survivor: bool
    has_totals: bool
    fits: tuple[bool, bool]
    windows: list[str]


class Resizer:
    """Serves one call of `elastic.run`. Every rank calls each method together.

    Topologies and windows from before that call are rebuilt. Those made inside it are dropped,
    since the training function is about to make them again.
    """

    def __init__(self) -> None:
        self._lasting = list(windows.by_name.values())
        self._topologies = topology.installed()
        self._survivors = 0
        self._is_orderly = False
        # The sums of each push-sum window and of its p over all ranks, before an orderly resize.
        self._mass: dict[str, tuple[Any, float]] = {}

    def hand_over(self) -> None:
        """No rank knows yet which will leave, so all note the total that survivors must keep."""
        if not self._windows():
            return
        for window in self._windows():
            window.settle()
        mass = {}
        for window in self._with_mass():
            if window.owner:
                window.owner.load(window)
            window.collect(is_guarded=False, with_p=True)
            if window.owner:
                window.owner.store(window)
            mass[window.name] = _totals(window, takes_part=True)
        self._mass = mass

    def standing(self, is_survivor: bool) -> WindowStanding:
        """What `begin` needs of each rank. This alone is not collective."""
        names = [window.name for window in self._windows()]
        return WindowStanding(is_survivor, bool(self._mass), self._topologies.fits(), names)

    def begin(self, everyone: list[WindowStanding]) -> None:
        """Call this first in a new generation."""
        for window in list(windows.by_name.values()):
            window.settle()
            if window not in self._lasting:
                windows.drop(window)
        windows.forget_transfers()
        for rank, theirs in enumerate(everyone):
            if theirs.windows != everyone[0].windows:
                raise MismatchError(
                    f"rank 0 made the windows {everyone[0].windows} before elastic.run, "
                    f"but rank {rank} made {theirs.windows}"
                )
        self._survivors = sum(each.is_survivor for each in everyone)
        self._is_orderly = all(each.has_totals for each in everyone if each.is_survivor)
        fits_ranks, fits_machines = map(all, zip(*(each.fits for each in everyone), strict=True))
        self._topologies.rebuild((fits_ranks, fits_machines))

    def reopen(self, is_survivor: bool) -> None:
        """Call this once the state has resumed. A newcomer's windows start from the mean."""
        mass, self._mass, survivors = self._mass, {}, self._survivors
        with_mass = self._with_mass() if self._windows() else []
        for window in self._windows():
            if window.owner:
                window.owner.load(window)
            p = 1.0
            if survivors and window in with_mass and self._is_orderly:
                p = _restore_mass(window, mass.get(window.name), survivors)
            elif survivors:
                _restart(window, is_survivor, has_newcomers=survivors < session.size())
            window.has_mass = window in with_mass
            window.open()
            window.p = p
            if window.owner:
                window.owner.store(window)

    def refill(self) -> None:
        """The optimizers' buffers are copies of parameters that the first sync has replaced."""
        if kept := [each for each in self._windows() if each.owner and not each.zero_init]:
            for window in kept:
                window.site.fill(Operand(window.tensor).data)
            allgather_object(None, "elastic windows")

    def _windows(self) -> list[Window]:
        alive = (each for each in self._lasting if windows.by_name.get(each.name) is each)
        return sorted(alive, key=lambda window: window.name)

    def _with_mass(self) -> list[Window]:
        own = {window.name for window in self._windows() if window.has_mass}
        names = set().union(*allgather_object(own, "elastic push-sum"))
        return [window for window in self._windows() if window.name in names]


def _totals(window: Window, takes_part: bool) -> tuple[Any, float]:
    operand = Operand(window.tensor)
    total, p = operand.framework.empty_like(operand.data), np.array([window.p * takes_part])
    if takes_part:
        _core.mix(dtype_name(total), [operand.data], [1.0], [total])
    else:
        total[...] = 0
    for each in (total, p):
        session.queue.allreduce(each, each, Sum, 1.0, 1.0, "elastic totals", None, None, True)
    return total, float(p[0])


def _restore_mass(window: Window, before: tuple[Any, float] | None, survivors: int) -> float:
    """The survivors share what those who left had. Returns this rank's new p."""
    total, total_p = _totals(window, takes_part=before is not None)
    if before:
        share = 1 / survivors
        _assign(window, [(None, 1.0), (before[0], share), (total, -share)])
        window.p = window.p + share * (before[1] - total_p)
    total, total_p = _totals(window, takes_part=before is not None)
    if before:
        return window.p
    _assign(window, [(total, 1 / total_p)])
    return 1.0


def _restart(window: Window, is_survivor: bool, has_newcomers: bool) -> None:
    """After a fault some mass is lost, so each rank starts again from its own estimate."""
    if is_survivor and window.p not in (0, 1):
        _assign(window, [(None, 1 / window.p)])
    window.p = 1.0
    if has_newcomers:
        total, count = _totals(window, is_survivor)
        if not is_survivor:
            _assign(window, [(total, 1 / count)])


def _assign(window: Window, terms: list[tuple[Any, float]]) -> None:
    """Sets the window's tensor to a weighted sum, in which None is that tensor."""
    operand = Operand(window.tensor)
    sources = [operand.data if term is None else term for term, _ in terms]
    _core.mix(dtype_name(operand.data), sources, [weight for _, weight in terms], [operand.data])
    operand.write_back()
