"""The daemon's event loop. It moves no tensors: the workers do that in the shared memory."""

import asyncio
import functools
import os
import resource
import signal
import socket
import sys

from shoal.runtime import _core
from shoal.runtime.control import messages
from shoal.runtime.control.channel import DaemonChannel
from shoal.runtime.control.messages import Bootstrap, Joined, Prompt, Refusal
from shoal.runtime.control.wire import Decoder, ProtocolError
from shoal.runtime.daemon import descendants
from shoal.runtime.daemon.clients import Client, Listener
from shoal.runtime.daemon.environment import worker_environment
from shoal.runtime.daemon.relay import Relay
from shoal.runtime.daemon.stalls import StallWatch
from shoal.runtime.daemon.workers import Workers
from shoal.runtime.machine import usable_cores

# The launcher keeps the daemon's standard input open for as long as it wants the job.
_LIFELINE = 0


class Daemon:
    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._loop = asyncio.get_running_loop()
        self._cores = usable_cores()
        self._channel = DaemonChannel(bootstrap.node, bootstrap.credentials)
        self._relay = Relay(sys.stdout.fileno())
        self._workers = Workers(self._relay, self._on_worker_exit)
        self._listener = Listener(self._on_worker_message)
        self._members: dict[int, Client] = {}
        self._joining: set[int] = set()
        self._debuggers: dict[int, Client] = {}
        self._segment: _core.Segment | None = None
        self._abandoned = asyncio.Event()

    async def run(self) -> None:
        self._loop.add_reader(_LIFELINE, self._abandon)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._abandon)
        self._channel.send(messages.Register(_free_port()))
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(self._serve())
            watching = tasks.create_task(self._watch_for_stalls())
            serving.add_done_callback(lambda _: self._abandoned.set())
            await self._abandoned.wait()
            serving.cancel()
            watching.cancel()
        self._workers.stop(signal.SIGTERM, self._settings.grace_period)
        await self._workers.all_exited.wait()
        descendants.end_all()
        self._channel.close()

    def _abandon(self) -> None:
        self._loop.remove_reader(_LIFELINE)
        self._abandoned.set()

    async def _serve(self) -> None:
        while not isinstance(order := await self._channel.receive(), messages.Finish):
            self._obey(order)
        descendants.end_all()
        self._workers.close_output()
        await self._relay.flushed.wait()

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Start():
                self._start_workers(order)
            case messages.Generation():
                self._form(order)
            case Refusal(rank):
                self._joining.discard(rank)
                self._members.pop(rank).send(order)
            case messages.Signal(number):
                self._workers.signal(number)
            case messages.Stop(number):
                self._workers.stop(number, self._settings.grace_period)
            case messages.Typed(rank) if rank in self._debuggers:
                self._debuggers.pop(rank).send(order)

    def _start_workers(self, start: messages.Start) -> None:
        ranks = start.table.nodes[self._bootstrap.node]
        _allow_descriptors(4 * len(ranks) + 64)
        for rank in ranks:
            environment = worker_environment(
                self._bootstrap.environment, start, rank, self._listener.address, self._cores
            )
            self._workers.start(rank, self._bootstrap.command, environment)

    def _form(self, generation: messages.Generation) -> None:
        ranks = generation.table.nodes[self._bootstrap.node]
        descriptor = _core.create_segment(ranks, self._cores, self._settings.fusion_bytes)
        self._segment = segment = _core.Segment(descriptor)
        self._joining.clear()
        for rank in ranks:
            client = self._members[rank]
            # A rank that left in good order has given its own cause by then.
            client.on_close = functools.partial(segment.abort, _core.AbortCause.RANK_DIED, rank)
            if client.closed:
                client.on_close()
            client.send(generation, [descriptor])
        os.close(descriptor)

    def _on_worker_message(self, client: Client, message: Joined | Prompt) -> None:
        rank = message.rank
        if isinstance(message, Prompt):
            self._debuggers[rank] = client
            self._workers.drain_output(rank)
            self._relay.send(message)
        elif rank in self._members and self._members[rank].is_connected():
            reason = f"rank {rank} is already in the job; a worker's subprocess cannot call init()"
            client.send(Refusal(rank, reason))
        else:
            self._members[rank] = client
            if rank not in self._joining:
                self._joining.add(rank)
                self._channel.send(message)

    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None:
        culprit = None
        if self._segment:
            cause = _core.AbortCause.RANK_DIED if status else _core.AbortCause.RANK_LEFT
            self._segment.abort(cause, rank)
            culprit = self._segment.culprit()
        self._channel.send(messages.Exited(rank, status, last_words, culprit))

    async def _watch_for_stalls(self) -> None:
        watch, watched = StallWatch(self._settings), self._segment
        while watch.interval:
            await asyncio.sleep(watch.interval)
            if self._segment is not watched:
                watch, watched = StallWatch(self._settings), self._segment
            if watched is None:
                continue
            match watch.observe(watched.holdups(), self._loop.time()):
                case messages.Notice() as notice:
                    self._relay.send(notice)
                case messages.Stalled() as stalled:
                    self._channel.send(stalled)


def serve() -> int:
    """Runs a daemon as its standard input describes, and returns its exit status."""
    descendants.adopt_orphans()
    decoder = Decoder[Bootstrap](Bootstrap)
    try:
        while data := os.read(_LIFELINE, 1 << 16):
            for bootstrap in decoder.feed(data):
                asyncio.run(_run(bootstrap))
                return 0
    except ProtocolError as error:
        print(error, file=sys.stderr)
    return 1


async def _run(bootstrap: Bootstrap) -> None:
    await Daemon(bootstrap).run()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
