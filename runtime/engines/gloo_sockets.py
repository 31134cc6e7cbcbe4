"""Watches and ends a Gloo group's connections.

Its own `abort` does nothing, but shutting its sockets down works.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence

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
        self._peers: set[bytes] = set()
        # The member at the far end of each connection.
        self._members: dict[bytes, int] = {}
        self._is_cut = False
        self._exceptions_before = _core.contained_gloo_exceptions()

    @contextlib.contextmanager
    def noting_listener(self) -> Iterator[None]:
        with _opening:
            before = _listeners()
            yield
            self.listener = next(iter(_listeners() - before), b"")

    def note_peers(self, listeners: Iterable[bytes]) -> None:
        self._peers = set(listeners)
        if self._is_cut:
            raise ConnectionAbortedError("the generation ended while its engines were connecting")

    def adopt(self) -> bytes:
        """Call this once the group has connected. Returns what the others' `note_ends` needs."""
        ends = {self.listener}
        for each, near, _ in self._connections():
            ends.add(near)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
            milliseconds = min(int(1000 * self._timeout), 2**31 - 1)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        return b",".join(ends)

    def note_ends(self, everyones: Sequence[bytes]) -> None:
        owners = {end: member for member, ends in enumerate(everyones) for end in ends.split(b",")}
        # Behind a NAT gateway, a peer has another name than it thinks.
        self._members = {far: owners[far] for _, _, far in self._connections() if far in owners}

    def lost_members(self) -> list[int]:
        """Those whose connections with this one have broken."""
        lost = self._members.keys() - {far for _, _, far in self._connections()}
        return [] if self._is_cut else sorted(self._members[each] for each in lost)

    def check(self) -> None:
        """Raises ConnectionError if a call may never return."""
        if self.lost_members():
            raise ConnectionError("a connection has broken")
        if _core.contained_gloo_exceptions() > self._exceptions_before:
            raise ConnectionError("a thread of Gloo's has failed")

    def cut(self) -> None:
        self._is_cut = True
        for each, _, _ in self._connections():
            with contextlib.suppress(OSError):  # It has just broken.
                each.shutdown(socket.SHUT_RDWR)

    def _connections(self) -> Iterator[tuple[socket.socket, bytes, bytes]]:
        """With the names of this end and the other."""
        for each in _tcp_sockets() if self.listener else ():
            try:
                near, far = _name(each.getsockname()), _name(each.getpeername())
            except OSError:  # It is not connected.
                continue
            if near == self.listener or far in self._peers:
                yield each, near, far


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
