"""What all daemons that `launch` starts have in common. They start the workers themselves."""

import asyncio
import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from shoal.runtime.base import failures
from shoal.runtime.daemon import standard_input
from shoal.runtime.daemon.environment import localize
from shoal.runtime.daemon.relay import Relay
from shoal.runtime.daemon.services import Event, NodeServices
from shoal.runtime.daemon.workers import Workers
from shoal.runtime.protocol import stdio
from shoal.runtime.protocol.control import Bootstrap
from shoal.runtime.protocol.inspection import Inspect, Vitals

# The launcher keeps the daemon's standard input open for as long as it wants the job.
_LIFELINE = 0


class LaunchedDaemon(ABC):
    def __init__(self, bootstrap: Bootstrap) -> None:
        assert bootstrap.program
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._program = localize(bootstrap.program) if bootstrap.is_remote else bootstrap.program
        # For the storage's credentials and endpoint, which a remote login lacks.
        os.environb.update(self._program.environment)
        self._loop = asyncio.get_running_loop()
        self._relay = Relay(sys.stdout.fileno())
        self._workers = Workers(self._relay, self._settings, self._on_worker_exit)
        self._node = NodeServices(bootstrap, self._on_event)
        self._abandoned = asyncio.Event()
        # When the workers were first told to stop.
        self._stopped_at: float | None = None

    async def run(self) -> None:
        self._loop.add_reader(_LIFELINE, self._hear_launcher)
        for number in (signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(number, self._abandoned.set)
        self._loop.add_signal_handler(signal.SIGTERM, self._on_sigterm)
        self._enter_directory()
        watches = [self._node.watch_for_stalls(), self._abandoned.wait()]
        duties = [failures.raise_the_first(), *self._duties(), *watches]
        tasks = [asyncio.create_task(duty) for duty in duties]
        ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in running:
            task.cancel()
        for error in filter(None, (task.exception() for task in ended)):
            self._on_own_failure(error)
        if not self._workers.all_exited.is_set():
            self._stop_workers(signal.SIGTERM)
            await self._workers.all_exited.wait()
        is_saved = await self._save_last_commit()
        self._workers.clear_away()
        for task in ended:
            task.result()
        self._say_last_words(is_saved)
        if not self._abandoned.is_set():
            waits = [asyncio.create_task(e.wait()) for e in (self._relay.flushed, self._abandoned)]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)

    @abstractmethod
    def _duties(self) -> list[Coroutine[Any, Any, None]]:
        """The daemon ends when one of them does."""

    @abstractmethod
    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None: ...

    def _answer_inspection(self, order: Inspect, send: Callable[[Vitals], None]) -> None:
        async def answer() -> None:
            send(await self._node.examine(order))

        failures.in_background(answer())

    def _hear_launcher(self) -> None:
        try:
            data = os.read(_LIFELINE, 1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self._loop.remove_reader(_LIFELINE)
            self._on_input_closed()
        for message in standard_input.decoder.feed(data):
            if isinstance(message, stdio.Signal):
                self._workers.signal(message.number)
            elif isinstance(message, stdio.Answer):
                self._node.reply(message.rank, message)

    def _on_input_closed(self) -> None:
        self._abandoned.set()

    def _on_sigterm(self) -> None:
        self._abandoned.set()

    def _on_own_failure(self, error: BaseException) -> None:  # noqa: B027
        """It is printed once the workers have gone and the last commit is saved."""

    def _say_last_words(self, is_saved: bool) -> None:  # noqa: B027
        pass

    def _on_event(self, event: Event) -> None:
        if isinstance(event, stdio.Prompt):
            self._workers.drain_output(event.rank)
        if isinstance(event, stdio.Notice | stdio.Request):
            self._relay.send(event)

    def _stop_workers(self, number: int, with_children: bool = True) -> None:
        self._stopped_at = self._stopped_at or self._loop.time()
        self._node.commits.store.hurry()
        self._workers.stop(number, self._settings.grace_period, with_children)

    async def _save_last_commit(self) -> bool:
        limit = self._settings.elastic_timeout
        if self._stopped_at:
            limit = self._stopped_at + self._settings.grace_period - self._loop.time()
        return await asyncio.to_thread(self._node.commits.store.flush, limit)

    def _enter_directory(self) -> None:
        if not self._bootstrap.is_remote:
            return
        try:
            os.chdir(self._program.directory)
        except OSError:
            missing = self._program.directory.decode(errors="replace")
            text = f"{self._bootstrap.host} lacks {missing}, so its workers start in {os.getcwd()}"
            self._relay.send(stdio.Notice(text))
