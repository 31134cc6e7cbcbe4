"""Watches and ends a Gloo group's connections.

Its own `abort` does nothing, so this works on its sockets, and on each send and receive.
"""

import contextlib
import ctypes
import os
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from shoal.runtime import _core
from shoal.runtime.base.settings import Settings
from shoal.runtime.base.threads import start_thread
from shoal.runtime.engines import gloo_works
from shoal.runtime.transport.sockets import KEEPALIVE_SECONDS

# A call that lasts this many seconds is checked for a broken connection.
PATIENCE = 0.2
# Shoal has its own stall warning and limit, and a peer's death is noticed without a timeout.
_FOREVER = 7 * 24 * 3600.0
_LEAST_CALL_TIMEOUT = 120.0
_LINGER_SECONDS = 0.3
# A sockaddr of the family AF_UNSPEC, which Python's sockets do not take.
_libc, _NO_ADDRESS = ctypes.CDLL(None), bytes(16)
# Where Linux's tcp_info has the least round trip, in microseconds.
_LEAST_ROUND_TRIP = struct.Struct("148xI")
# Held while a group opens its listener, so that each can tell which is its own.
_opening = threading.Lock()


class GlooSockets:
    """Those of one engine's groups. Every connection has one end at a member's listener.

    With an elastic job's settings they time out, since new ones are quicker than TCP's retries.
    """

    def __init__(self, elastic: Settings | None = None) -> None:
        self.listeners: list[bytes] = []
        # To the farthest peer, in seconds.
        self.round_trip = 0.0
        self._timeout = elastic.heartbeat_timeout if elastic else 0
        # The last resort for a thread that `cut` cannot free.
        wanted = max(elastic.elastic_timeout, _LEAST_CALL_TIMEOUT) if elastic else _FOREVER
        self._call_timeout = timedelta(seconds=min(wanted, _FOREVER))
        self._awaited: list[Any] = []
        self._peers: set[bytes] = set()
        # The member at the far end of each connection.
        self._members: dict[bytes, int] = {}
        self._inodes: set[int] = set()
        self._is_cut = False
        self._exceptions_before = _core.contained_gloo_exceptions()

    @contextlib.contextmanager
    def noting_listener(self) -> Iterator[None]:
        with _opening:
            before = _listeners()
            yield
            self.listeners.append(next(iter(_listeners() - before), b""))

    def note_peers(self, listeners: Iterable[bytes]) -> None:
        self._peers = self._peers.union(listeners)
        self._require_whole()

    def adopt(self) -> bytes:
        """Call this once a group has connected. Returns what the others' `note_ends` needs."""
        ends = set(self.listeners)
        for each, near, _ in self._connections():
            ends.add(near)
            self._inodes = self._inodes | {os.fstat(each.fileno()).st_ino}
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
            milliseconds = min(int(1000 * self._timeout), 2**31 - 1)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
            self.round_trip = max(self.round_trip, _round_trip(each))
        self._require_whole()
        return b",".join(ends)

    def note_ends(self, everyones: Sequence[bytes]) -> None:
        owners = {end: member for member, ends in enumerate(everyones) for end in ends.split(b",")}
        # Behind a NAT gateway, a peer has another name than it thinks.
        found = {far: owners[far] for _, _, far in self._connections() if far in owners}
        self._members = self._members | found

    def wait(self, works: list[Any]) -> None:
        """For Gloo's sends and receives. It raises after `cut`."""
        self._awaited = works
        try:
            if self._is_cut or not all(work.wait(self._call_timeout) for work in works):
                raise RuntimeError("the generation ended during a transfer")
        finally:
            self._awaited = []

    def lost_members(self) -> list[int]:
        """Those whose connections with this one have broken."""
        members = self._members
        lost = members.keys() - {far for _, _, far in self._connections()}
        return [] if self._is_cut else sorted({members[each] for each in lost})

    def check(self) -> None:
        """Raises ConnectionError if a call may never return."""
        if self.lost_members():
            raise ConnectionError("a connection has broken")
        if _core.contained_gloo_exceptions() > self._exceptions_before:
            raise ConnectionError("a thread of Gloo's has failed")

    def cut(self) -> None:
        """Ends the waits at once, and the connections a little later, even if Gloo closes them.

        A write that fails can deadlock Gloo for good, so all members first get time to stop.
        """
        kept = [_duplicate(each.fileno()) for each, _, _ in self._connections()]
        self._is_cut = True
        if awaited := self._awaited:
            gloo_works.abort(awaited)
        if kept:
            start_thread(_end_later, kept)

    def sever(self) -> None:
        """After `cut`. Gloo then touches no tensor, whatever state its threads are in."""
        is_refused = False
        for each in _tcp_sockets():
            if os.fstat(each.fileno()).st_ino in self._inodes:
                # Connecting to no address empties a socket, once a read under way has ended.
                is_refused |= bool(_libc.connect(each.fileno(), _NO_ADDRESS, len(_NO_ADDRESS)))
                # This fails, but makes it readable again. Gloo would otherwise spin on it for good.
                _shut_down(each)
        for each, _, _ in self._connections():  # Those that are still being set up.
            _shut_down(each)
        if is_refused:  # As in some sandboxes. Gloo gets time to read what has arrived.
            time.sleep(PATIENCE)

    def _require_whole(self) -> None:
        if self._is_cut:
            raise ConnectionAbortedError("the generation ended while its engines were connecting")

    def _connections(self) -> Iterator[tuple[socket.socket, bytes, bytes]]:
        """With the names of this end and the other."""
        for each in _tcp_sockets() if self.listeners else ():
            try:
                near, far = _name(each.getsockname()), _name(each.getpeername())
            except OSError:  # It is not connected.
                continue
            if near in self.listeners or far in self._peers:
                yield each, near, far


def _end_later(connections: list[socket.socket]) -> None:
    time.sleep(_LINGER_SECONDS)
    for each in connections:
        with each:
            _shut_down(each)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):  # It has broken already.
        connection.shutdown(socket.SHUT_RDWR)


def _duplicate(number: int) -> socket.socket:
    descriptor = os.dup(number)
    try:
        # With this flag, Python leaves the shared blocking mode as it is.
        return socket.socket(-1, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, -1, descriptor)
    except OSError:
        os.close(descriptor)
        raise


def _round_trip(connection: socket.socket) -> float:
    size = _LEAST_ROUND_TRIP.size
    facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size).ljust(size, b"\0")
    microseconds: int = _LEAST_ROUND_TRIP.unpack(facts)[0]
    return microseconds / 1e6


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
            each = _duplicate(int(number))
        except OSError:
            continue
        with each:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                yield each
