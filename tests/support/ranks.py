"""Runs a test's body on every rank of a job that many tests share."""

import importlib
import inspect
import os
import socket
import sys
import traceback
from multiprocessing.connection import Connection, wait

import pytest

from support.jobs import CHECKOUT, Job

TIMEOUT = 150
MAX_RANKS = 16


def on_ranks(*layouts):
    """Makes a test of the function, for each layout. Put `parametrize` marks above it.

    A layout is a number of ranks, or the ranks of logical nodes and an optional engine, such as
    "2+1" or "2+1 mpi".
    """

    def decorate(body):
        def test(rank_pools, layout, **arguments):
            rank_pools.run(layout, body, arguments)

        test.body = body
        names = ["rank_pools", "layout", *inspect.signature(body).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.parametrize("layout", layouts)(test)

    return decorate


def logical_nodes(slots):
    return ",".join(f"127.0.0.{node}:{count}" for node, count in enumerate(slots, 1))


class Pool:
    def __init__(self, layout, folder):
        nodes, _, engine = str(layout).partition(" ")
        slots = [int(count) for count in nodes.split("+")]
        size = sum(slots)
        where = ["-np", str(size)] if engine == "mpi" else ["-H", logical_nodes(slots)]
        address = f"shoal-test-{os.getpid()}-{layout}"
        where += [] if engine == "mpi" else ["--preload=torch,torch._dynamo,networkx,pytest"]
        command = ["launch", *where, sys.executable, "-m", "support.ranks", address]
        variables = {"PYTHONPATH": str(CHECKOUT / "tests"), "SHOAL_ENGINE": engine}
        with socket.create_server("\0" + address, family=socket.AF_UNIX) as server:
            self.job = Job(command, folder, env=variables)
            assert wait([server], TIMEOUT), self.job.stderr
            server.settimeout(TIMEOUT)
            self.ranks = [Connection(server.accept()[0].detach()) for _ in range(size)]

    def run(self, body, arguments):
        for rank in self.ranks:
            rank.send((body.__module__, body.__name__, arguments))
        running = list(self.ranks)
        while running:
            ready = wait(running, TIMEOUT)
            assert ready, f"the ranks hang\n{self.job.stderr}"
            for rank in ready:
                running.remove(rank)
                try:
                    failure = rank.recv()
                except (EOFError, ConnectionError):
                    self.job.wait()
                    failure = self.job.report
                if failure:
                    pytest.fail(failure, pytrace=False)

    def close(self):
        for rank in self.ranks:
            rank.close()
        self.job.succeed()


class RankPools:
    def __init__(self, folder):
        self._folder = folder
        self._pools = {}

    def run(self, layout, body, arguments):
        pool = self._pools.pop(layout, None) or Pool(layout, self._folder)
        try:
            pool.run(body, arguments)
        except BaseException:
            pool.job.kill()  # Its ranks are out of step.
            raise
        self._pools[layout] = pool
        # Ranks take much memory, so only the most recently used jobs are kept.
        while sum(len(each.ranks) for each in self._pools.values()) > MAX_RANKS:
            self._pools.pop(next(iter(self._pools))).close()

    def close(self):
        for pool in self._pools.values():
            pool.close()


def serve(address):
    import shoal.numpy

    shoal.numpy.init()
    client = socket.socket(socket.AF_UNIX)
    client.connect("\0" + address)
    connection = Connection(client.detach())
    while True:
        try:
            module, name, arguments = connection.recv()
        except EOFError:
            return
        try:
            getattr(importlib.import_module(module), name).body(**arguments)
        except BaseException:
            connection.send(f"rank {shoal.numpy.rank()}: {traceback.format_exc()}")
        else:
            connection.send(None)


if __name__ == "__main__":
    serve(sys.argv[1])
