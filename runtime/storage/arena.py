"""The node's memory for windows and tables: one sparse file, which outlasts generations."""

import mmap
import os
import threading
from collections.abc import Iterable

import psutil

from shoal.runtime import _core
from shoal.runtime.base.machine import memory_file
from shoal.runtime.base.threads import start_thread


class SharedArena:
    """No offset is ever given out twice, so a rank that has been left behind can harm nothing."""

    def __init__(self) -> None:
        self.descriptor = memory_file("shoal-windows")
        self.size = 0
        # By offset: the size, and the process that it lasts as long as. None is the generation.
        self._allocations: dict[int, tuple[int, int | None]] = {}
        self._lock = threading.Lock()

    def allocate(self, size: int, owner: int | None) -> int:
        """Returns the offset of that many zeros."""
        with self._lock:
            offset, size = self.size, _whole_pages(size)
            os.ftruncate(self.descriptor, offset + size)
            self.size += size
            self._allocations[offset] = size, owner
        return offset

    def free(self, offsets: Iterable[int], later: bool = False, mappings: object = None) -> None:
        """It takes time that grows with the memory, as does dropping the last `mappings` of it."""
        allocations = [(offset, self._allocations.pop(offset)[0]) for offset in offsets]

        def punch_holes(_: object) -> None:
            for allocation in allocations:
                _core.punch_hole(self.descriptor, *allocation)

        if later and allocations:
            start_thread(punch_holes, mappings)
        else:
            punch_holes(mappings)

    def map(self, offset: int, size: int) -> _core.Mapping:
        if offset + size > self.size:
            raise ValueError("a window lies outside the node's memory")
        return map_allocation(self.descriptor, offset, size)

    def sweep(self) -> None:
        """Call this between generations. Until then, peers may read a dead rank's tensors."""
        allocations = list(self._allocations.items())
        living = {owner for _, (_, owner) in allocations if owner}
        living = set(filter(psutil.pid_exists, living))
        self.free([offset for offset, (_, owner) in allocations if owner not in living], later=True)


def map_allocation(descriptor: int, offset: int, size: int) -> _core.Mapping:
    return _core.Mapping(descriptor, offset, _whole_pages(size))


def _whole_pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
