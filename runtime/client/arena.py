"""A worker's way to its node's memory for windows. With no daemon, the worker keeps it itself."""

import contextlib
import os

from shoal.runtime import _core
from shoal.runtime.protocol.requests import Allocate, Allocated
from shoal.runtime.storage.arena import SharedArena, map_allocation
from shoal.runtime.storage.mailbox import Allocation
from shoal.runtime.transport.link import DaemonLink


class ArenaClient:
    """Outlasts generations, as the tensors that have been moved into the arena do."""

    def __init__(self, daemon_address: str | None) -> None:
        self.daemon_address = daemon_address
        self._own = None if daemon_address else SharedArena()
        self._descriptor = self._own.descriptor if self._own else -1

    def allocate(self, size: int, outlasts_generation: bool) -> Allocation:
        if self._own:
            return Allocation(self._own.allocate(size, None), size)
        assert self.daemon_address
        with contextlib.closing(DaemonLink(self.daemon_address, rank=-1)) as link:
            reply, descriptors = link.ask(Allocate(size, outlasts_generation))
        if not isinstance(reply, Allocated):
            raise MemoryError(f"cannot get {size} bytes for a window: {reply}")
        self.close()
        (self._descriptor,) = descriptors
        os.set_inheritable(self._descriptor, False)
        return Allocation(reply.offset, size)

    def map(self, allocation: Allocation) -> _core.Mapping:
        """The whole allocation. This process must have made one of its own before."""
        return map_allocation(self._descriptor, allocation.offset, allocation.size)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
