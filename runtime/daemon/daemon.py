"""A daemon that `launch` started. It obeys the coordinator, and starts the workers itself."""

import asyncio
import os
import resource
import signal
import socket
import sys

from shoal.runtime._core import AbortCause
from shoal.runtime.control import messages
from shoal.runtime.control.channel import DaemonChannel
from shoal.runtime.control.messages import Bootstrap
from shoal.runtime.daemon import descendants
from shoal.runtime.daemon.environment import localize, worker_environment
from shoal.runtime.daemon.node import Event, Node
from shoal.runtime.daemon.relay import Relay
from shoal.runtime.daemon.standard_input import run_daemon
from shoal.runtime.daemon.workers import Workers

# The launcher keeps the daemon's standard input open for as long as it wants the job.
_LIFELINE = 0


class Daemon:
    def __init__(self, bootstrap: Bootstrap) -> None:
        assert bootstrap.program
        self._bootstrap = bootstrap
        self._program = localize(bootstrap.program) if bootstrap.is_remote else bootstrap.program
        self._grace_period = bootstrap.settings.grace_period
        self._loop = asyncio.get_running_loop()
        self._channel = DaemonChannel()
        self._relay = Relay(sys.stdout.fileno())
        self._workers = Workers(self._relay, self._on_worker_exit)
        self._node = Node(bootstrap, self._on_event)

    async def run(self) -> None:
        abandoned = asyncio.Event()
        self._loop.add_reader(_LIFELINE, abandoned.set)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self._loop.add_signal_handler(number, abandoned.set)
        duties = [self._serve(), abandoned.wait()]
        tasks = [asyncio.create_task(duty) for duty in duties]
        watching = asyncio.create_task(self._node.watch_for_stalls())
        ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._loop.remove_reader(_LIFELINE)
        for task in (*running, watching):
            task.cancel()
        self._workers.stop(signal.SIGTERM, self._grace_period)
        await self._workers.all_exited.wait()
        self._workers.clear_away()
        for task in ended:
            task.result()

    async def _serve(self) -> None:
        assert self._bootstrap.credentials
        self._enter_directory()
        await self._channel.connect(self._bootstrap.node, self._bootstrap.credentials)
        self._channel.send(await self._node.register())
        while not isinstance(order := await self._channel.receive(), messages.Finish):
            await self._obey(order)
        self._workers.clear_away()
        await self._relay.flushed.wait()

    async def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Prepare():
                self._workers.clear_away()
                self._channel.send(messages.Ready(await self._node.prepare(order), _free_port()))
            case messages.Start():
                self._start_workers(order)
            case messages.Generation():
                self._node.form(order)
            case messages.Refusal() | messages.Answer():
                self._node.reply(order)
            case messages.Signal(number):
                self._workers.signal(number)
            case messages.Stop(number):
                self._workers.stop(number, self._grace_period)

    def _enter_directory(self) -> None:
        if self._bootstrap.is_remote:
            try:
                os.chdir(self._program.directory)
            except OSError:
                missing = self._program.directory.decode(errors="replace")
                text = (
                    f"{self._bootstrap.host} lacks {missing}, so its workers start in {os.getcwd()}"
                )
                self._relay.send(messages.Notice(text))

    def _start_workers(self, start: messages.Start) -> None:
        ranks = start.table.nodes[self._bootstrap.node]
        _allow_descriptors(6 * len(ranks) + 4 * self._bootstrap.nodes + 64)
        self._node.start(start.table, start.addresses)
        for rank in ranks:
            environment = worker_environment(
                self._program.environment, self._bootstrap, start, self._node, rank
            )
            self._workers.start(rank, self._program.command, environment)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, messages.Joined | messages.Stalled):
            self._channel.send(event)
            return
        if isinstance(event, messages.Prompt):
            self._workers.drain_output(event.rank)
        self._relay.send(event)

    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None:
        culprit = self._node.abort(AbortCause.RANK_DIED if status else AbortCause.RANK_LEFT, rank)
        self._channel.send(messages.Exited(rank, status, last_words, culprit))


def serve() -> int:
    descendants.adopt_orphans()

    async def main(bootstrap: Bootstrap) -> None:
        await Daemon(bootstrap).run()

    return run_daemon(main)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))
