"""Gloo's engines on threads of one process, with real connections."""

import contextlib
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shoal.runtime.engines import gloo_sockets
from shoal.runtime.engines.gloo import GlooEngine
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.torch import Sum


class Store(dist.HashStore):
    def close(self):
        pass


def connect(size):
    store = Store()

    def open_engine(rank):
        return GlooEngine(store, rank, size, "127.0.0.1", GlooSockets())

    with ThreadPoolExecutor(size) as threads:
        return list(threads.map(open_engine, range(size)))


@pytest.mark.parametrize("size", [2, 4, 7])
def test_a_broadcast_reaches_every_member_from_any_root(size):
    def broadcast(engine):
        tensors = [torch.full((1000,), 10 * root + engine.rank) for root in range(size)]
        for root, tensor in enumerate(tensors):
            engine.broadcast(tensor, root)
        return [each.unique().item() for each in tensors]

    engines = connect(size)
    with ThreadPoolExecutor(size) as threads:
        assert list(threads.map(broadcast, engines)) == [list(range(0, 11 * size, 11))] * size
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("ending", [GlooEngine.abort, lambda engine: engine._sockets.cut()])
@pytest.mark.parametrize(("call", "argument"), [("allreduce", Sum), ("broadcast", 0)])
def test_an_abort_frees_threads_in_the_middle_of_a_message(call, argument, ending):
    def repeat(engine):
        tensor = torch.zeros(1 << 21)
        try:
            while True:
                getattr(engine, call)(tensor, argument)
        except RuntimeError:
            engine.close()

    pauses = random.Random(0)
    for _ in range(15):
        engines = connect(2)
        threads = [threading.Thread(target=repeat, args=[each], daemon=True) for each in engines]
        for thread in threads:
            thread.start()
        time.sleep(pauses.uniform(0.005, 0.02))
        for engine in engines:
            ending(engine)
        for thread in threads:
            thread.join(30)
            assert not thread.is_alive()


def test_a_cut_connection_takes_a_peers_writes_for_a_while_and_then_ends(monkeypatch):
    has_lingered = threading.Event()
    monkeypatch.setattr(gloo_sockets, "time", SimpleNamespace(sleep=lambda _: has_lingered.wait()))
    sockets = GlooSockets()
    with sockets.noting_listener():
        listener = socket.create_server(("127.0.0.1", 0))
    with listener, socket.create_connection(listener.getsockname()) as far:
        with listener.accept()[0]:
            sockets.cut()
        for _ in range(3):
            far.sendall(b"late")
        has_lingered.set()
        with contextlib.suppress(ConnectionResetError):
            assert far.recv(1) == b""
