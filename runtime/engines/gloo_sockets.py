"""Watches and ends a Gloo group's connections.

Its own `abort` does nothing, but shutting its sockets down works.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator

from shoal.runtime import _core
from shoal.runtime.transport.sockets import KEEPALIVE_SECONDS

# Held while a group opens its listener, so that each can tell which is its own.
_opening = threading.Lock()


class GlooSockets:
    """Every connection of a group has one end at a member's listener.

    With a `timeout`, one breaks after that many seconds without an answer.
    """

    def __init__(self, timeout: float = 0) -> None:
        self.listener = b""
        self._timeout = timeout
        self._listeners: dict[bytes, int] = {}
        # The far end of each connection.
        self._ends: set[bytes] = set()
        self._is_cut = False
        self._exceptions_before = _core.contained_gloo_exceptions()

    @contextlib.contextmanager
    def noting_listener(self) -> Iterator[None]:
        with _opening:
            before = _listeners()
            yield
            self.listener = next(iter(_listeners() - before), b"")

    def note_peers(self, listeners: Iterable[bytes]) -> None:
        self._listeners = {listener: member for member, listener in enumerate(listeners)}
        if self._is_cut:
            raise ConnectionAbortedError("the generation ended while its engines were connecting")

    def adopt(self) -> None:
        """Call this once the group has connected."""
        ends = set()
        for each, far in self._connections():
            ends.add(far)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
            milliseconds = min(int(1000 * self._timeout), 2**31 - 1)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._ends = ends

    def suspects(self) -> list[int]:
        """The members whose connections with this one may be those that have broken.

        One that called this member is known only by its address, which it may share or hide.
        """
        lost, listeners = self._lost_ends(), self._listeners
        callers = listeners.keys() - self._ends - {self.listener}
        found = lost & listeners.keys()
        for end in lost - found:
            found |= {each for each in callers if each.split()[0] == end.split()[0]} or callers
        return sorted(listeners[each] for each in found)

    def check(self) -> None:
        """Raises ConnectionError if a call may never return."""
        if self._lost_ends():
            raise ConnectionError("a connection has broken")
        if _core.contained_gloo_exceptions() > self._exceptions_before:
            raise ConnectionError("a thread of Gloo's has failed")

    def cut(self) -> None:
        self._is_cut = True
        for each, _ in self._connections():
            with contextlib.suppress(OSError):  # It has just broken.
                each.shutdown(socket.SHUT_RDWR)

    def _lost_ends(self) -> set[bytes]:
        return set() if self._is_cut else self._ends - {far for _, far in self._connections()}

    def _connections(self) -> Iterator[tuple[socket.socket, bytes]]:
        """With the name of the far end."""
        for each in _tcp_sockets() if self.listener else ():
            try:
                near, far = _name(each.getsockname()), _name(each.getpeername())
            except OSError:  # It is not connected.
                continue
            if near == self.listener or far in self._listeners:
                yield each, far


def _name(address: tuple[str, int]) -> bytes:
    return f"{address[0]} {address[1]}".encode()


def _listeners() -> set[bytes]:
    return {
        _name(each.getsockname())
        for each in _tcp_sockets()
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


def _tcp_sockets() -> Iterator[socket.socket]:
    """Duplicates, so that a number that is closed and reused meanwhile cannot be mistaken."""
    for number in os.listdir("/proc/self/fd"):
        try:
            # Closing a duplicate of a file would drop the process's locks on it.
            if not os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                continue
            descriptor = os.dup(int(number))
        except OSError:
            continue
        try:
            # With this flag, Python leaves the shared blocking mode as it is.
            each = socket.socket(-1, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, -1, descriptor)
        except OSError:
            os.close(descriptor)
            continue
        with each:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                yield each
