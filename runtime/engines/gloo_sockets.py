"""Ends a Gloo group's waits. Its own `abort` does nothing, but shutting its sockets down works."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator

# Held while a group opens its listener, so that each can tell which is its own.
_opening = threading.Lock()


class GlooSockets:
    """Every connection of a group has one end at a member's listener."""

    def __init__(self) -> None:
        self.listener = b""
        self._peers: set[bytes] = set()
        self._is_cut = False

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

    def cut(self) -> None:
        self._is_cut = True
        for each in _tcp_sockets() if self.listener else ():
            with contextlib.suppress(OSError):  # It is not connected.
                peer = _name(each.getpeername())
                if _name(each.getsockname()) == self.listener or peer in self._peers:
                    each.shutdown(socket.SHUT_RDWR)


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
