"""The node's memory for windows: one sparse file, which outlasts generations."""

import mmap
import os
from collections import defaultdict

import psutil

from shoal.runtime import _core


class Commons:
    """No offset is ever given out twice, so a rank that has been left behind can harm nothing."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("shoal-windows", os.MFD_CLOEXEC)
        self.size = 0
        # Offsets and sizes by the process that they last as long as. None is the generation.
        self._plots: dict[int | None, list[tuple[int, int]]] = defaultdict(list)

    def allocate(self, size: int, owner: int | None) -> int:
        """Returns the offset of that many zeros."""
        offset, size = self.size, _whole_pages(size)
        os.ftruncate(self.descriptor, offset + size)
        self.size += size
        self._plots[owner].append((offset, size))
        return offset

    def map(self, offset: int, size: int) -> _core.Mapping:
        if offset + size > self.size:
            raise ValueError("a window lies outside the node's memory")
        return map_plot(self.descriptor, offset, size)

    def sweep(self) -> None:
        """Call this between generations. Until then, peers may read a dead rank's tensors."""
        for owner in list(self._plots):
            if owner is None or not psutil.pid_exists(owner):
                for offset, size in self._plots.pop(owner):
                    self.map(offset, size).discard()


def map_plot(descriptor: int, offset: int, size: int) -> _core.Mapping:
    return _core.Mapping(descriptor, offset, _whole_pages(size))


def _whole_pages(size: int) -> int:
    return max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
