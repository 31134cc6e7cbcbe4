"""Puts a window's tensor where other processes can read it."""

import os
import weakref
from typing import NamedTuple

from shoal._collectives.p2p import Operand
from shoal.runtime import _core
from shoal.runtime.client.arena import CommonsClient
from shoal.runtime.storage.mailbox import Plot


class Home(NamedTuple):
    """The tensor's own memory if it could move, and otherwise room for a copy."""

    plot: Plot
    memory: memoryview
    # Keeps the plot from being given back.
    lease: memoryview


class _Moved(NamedTuple):
    commons: CommonsClient
    plot: Plot
    lease: "weakref.ref[memoryview]"


# Storages that lie in the commons, by their addresses.
_moved: dict[int, _Moved] = {}


def settle(operand: Operand, commons: CommonsClient) -> Home:
    """A tensor moves once, with all its views, and stays until it is freed."""
    tensor, size = operand.tensor, operand.data.nbytes
    storage = None if operand.is_copy or not size else operand.framework.storage(tensor)
    if storage and storage.can_move:
        plot, lease = _lease(commons, storage.size)
        operand.framework.move(tensor, lease)
        storage = storage._replace(address=_core.address_of(lease))
        _moved[storage.address] = _Moved(commons, plot, weakref.ref(lease))
    moved = _moved.get(storage.address) if storage else None
    if storage and moved and moved.commons is commons and (held := moved.lease()) is not None:
        start = _core.address_of(tensor) - storage.address
        return Home(Plot(moved.plot.offset, moved.plot.size, start), held[start:][:size], held)
    plot, lease = _lease(commons, size)
    return Home(plot, lease, lease)


def _lease(commons: CommonsClient, size: int) -> tuple[Plot, memoryview]:
    plot = commons.allocate(size, outlasts_generation=True)
    mapping = commons.map(plot)
    lease = memoryview(mapping)[:size]
    # Not at exit, when slower ranks may still read it.
    weakref.finalize(lease, _vacate, mapping, os.getpid()).atexit = False
    return plot, lease


def _vacate(mapping: _core.Mapping, owner: int) -> None:
    _moved.pop(_core.address_of(mapping), None)
    if os.getpid() == owner:
        mapping.discard()
