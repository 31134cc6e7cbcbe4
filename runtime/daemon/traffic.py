"""Counts what the daemon sends, as the kernel does for each of its TCP connections."""

import contextlib
import os
import socket
import stat
import struct

# Linux's struct tcp_info, as far as tcpi_bytes_acked.
_ACKNOWLEDGED = struct.Struct("=120xQ")


class Traffic:
    """What a connection sends between the last look and its end is missed."""

    def __init__(self) -> None:
        self._by_connection: dict[int, int] = {}
        self._total = 0

    def sent_bytes(self) -> int:
        earlier, self._by_connection = self._by_connection, {}
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # It has been closed, or is not TCP's.
                if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                    self._by_connection[status.st_ino] = _acknowledged(descriptor)
        counts = self._by_connection.items()
        self._total += sum(max(0, count - earlier.get(inode, 0)) for inode, count in counts)
        return self._total


def _acknowledged(descriptor: int) -> int:
    connection = socket.socket(fileno=descriptor)
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ACKNOWLEDGED.size)
    finally:
        connection.detach()
    return int(_ACKNOWLEDGED.unpack(info.ljust(_ACKNOWLEDGED.size, b"\0"))[0])
