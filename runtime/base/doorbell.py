"""Wakes one of the daemon's threads from its poll."""

import math
import os
import threading
import time
from typing import Any

import zmq


class Doorbell:
    """Workers ring it too, through copies of its descriptor."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lock = threading.Lock()

    def ring(self) -> None:
        """Does nothing once it is closed."""
        with self._lock:
            if self.descriptor >= 0:
                os.eventfd_write(self.descriptor, 1)

    def wait(self, socket: zmq.Socket[bytes] | None, *deadlines: float | None) -> None:
        """Until it rings, the socket has a message, or the first of these times has come."""
        first = min(filter(None, deadlines), default=None)
        timeout = -1 if first is None else max(0, math.ceil(1000 * (first - time.monotonic())))
        awaited: list[tuple[Any, int]] = [(self.descriptor, zmq.POLLIN)]
        awaited += [] if socket is None else [(socket, zmq.POLLIN)]
        if (self.descriptor, zmq.POLLIN) in list[object](zmq.zmq_poll(awaited, timeout)):
            os.eventfd_read(self.descriptor)

    def close(self) -> None:
        with self._lock:
            os.close(self.descriptor)
            self.descriptor = -1
