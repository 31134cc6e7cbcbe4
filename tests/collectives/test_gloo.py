"""Gloo's engines on threads of one process, with real connections."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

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


@pytest.mark.parametrize(("call", "argument"), [("allreduce", Sum), ("broadcast", 0)])
def test_an_abort_frees_threads_in_the_middle_of_a_message(call, argument):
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
            engine.abort()
        for thread in threads:
            thread.join(30)
            assert not thread.is_alive()
