"""Puts a window's tensor where other processes can read it."""

import os
import weakref
from typing import NamedTuple

from shoal._collectives.p2p import Operand
from shoal.runtime import _core
from shoal.runtime.client.arena import ArenaClient
from shoal.runtime.storage.mailbox import Allocation


class Home(NamedTuple):
    """The tensor's own memory if it could move, and otherwise room for a copy."""

    allocation: Allocation
    memory: memoryview
    # Keeps the allocation from being given back.
    lease: memoryview


class _Moved(NamedTuple):
    arena: ArenaClient
    allocation: Allocation
    lease: "weakref.ref[memoryview]"


# Storages that lie in the arena, by their addresses.
_moved: dict[int, _Moved] = {}


def settle(operand: Operand, arena: ArenaClient) -> Home:
    """A tensor moves once, with all its views, and stays until it is freed."""
    tensor, size = operand.tensor, operand.data.nbytes
    storage = None if operand.is_copy or not size else operand.framework.storage(tensor)
    if storage and storage.can_move:
        allocation, lease = _lease(arena, storage.size)
        operand.framework.move(tensor, lease)
        storage = storage._replace(address=_core.address_of(lease))
        _moved[storage.address] = _Moved(arena, allocation, weakref.ref(lease))
    moved = _moved.get(storage.address) if storage else None
    if storage and moved and moved.arena is arena and (held := moved.lease()) is not None:
        start = _core.address_of(tensor) - storage.address
        place = Allocation(moved.allocation.offset, moved.allocation.size, start)
        return Home(place, held[start:][:size], held)
    allocation, lease = _lease(arena, size)
    return Home(allocation, lease, lease)


def _lease(arena: ArenaClient, size: int) -> tuple[Allocation, memoryview]:
    allocation = arena.allocate(size, outlasts_generation=True)
    mapping = arena.map(allocation)
    lease = memoryview(mapping)[:size]
    # Not at exit, when slower ranks may still read it.
    weakref.finalize(lease, _vacate, mapping, os.getpid()).atexit = False
    return allocation, lease


def _vacate(mapping: _core.Mapping, owner: int) -> None:
    _moved.pop(_core.address_of(mapping), None)
    if os.getpid() == owner:
        mapping.discard()
