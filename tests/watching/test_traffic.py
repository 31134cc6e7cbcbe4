"""The daemon's count of the bytes that it has sent."""

import socket

from shoal.runtime.daemon.traffic import Traffic
from support.jobs import wait_until


def test_it_counts_tcp_alone_and_keeps_what_a_closed_connection_has_sent():
    traffic, (local, other) = Traffic(), socket.socketpair()
    with local, other, socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client, server.accept()[0]:
            before = traffic.sent_bytes()
            local.sendall(bytes(20_000))
            client.sendall(bytes(10_000))
            wait_until(lambda: traffic.sent_bytes() >= before + 10_000, "the acknowledgement")
        assert traffic.sent_bytes() == before + 10_000
