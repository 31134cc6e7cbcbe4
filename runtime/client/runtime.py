"""A worker's membership of a job, from `init()` to `shutdown()`."""

import ctypes
import os
import threading

from shoal.runtime import _core
from shoal.runtime.client.link import DaemonLink
from shoal.runtime.control import messages
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.errors import PeerLost


class Runtime:
    """Joining waits for every rank. With no launcher, the job is this process alone."""

    def __init__(self) -> None:
        self._link = DaemonLink.from_environment()
        if self._link:
            rank = self._link.rank
            table, descriptor = _join(self._link)
        else:
            rank, table = 0, RankTable.filling([1])
            descriptor = _core.create_segment([rank], cores=1)
        self.position = table.position(rank)
        try:
            self.queue = _core.Queue(descriptor, self.position.local_rank)
        finally:
            os.close(descriptor)
        if self._link:
            self._watcher = threading.Thread(target=self._watch_daemon, daemon=True)
            self._watcher.start()

    def leave(self) -> None:
        """Discards what is in flight. Collectives that need this rank then fail on the others."""
        self.queue.leave()
        if self._link:
            self._link.hang_up()
            self._watcher.join()
            self._link.close()

    def disown(self) -> None:
        """Call this in a forked child, which has neither the queue's memory nor its thread."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.queue))  # So that it is never destroyed.
        if self._link:
            self._link.close()

    def _watch_daemon(self) -> None:
        assert self._link
        self._link.wait_until_closed()
        self.queue.segment.abort(_core.AbortCause.DAEMON_LOST)


def _join(link: DaemonLink) -> tuple[RankTable, int]:
    try:
        reply, descriptors = link.ask(messages.Joined(link.rank))
        if isinstance(reply, messages.Refusal):
            raise PeerLost(reply.reason)
    except BaseException:
        link.close()
        raise
    assert isinstance(reply, messages.Generation)
    return reply.table, descriptors[0]
