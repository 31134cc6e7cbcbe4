"""What the launcher does for any job: it starts daemons, shows their output, and sees them out."""

import asyncio
import contextlib
import logging
import os
import shlex
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from shoal.launcher.hosts.daemon_process import DaemonProcess
from shoal.launcher.hosts.starters import Starter
from shoal.launcher.jobs import run_folder
from shoal.launcher.jobs.spec import JobSpec
from shoal.launcher.output.screen import Screen
from shoal.runtime.base.machine import allow_descriptors
from shoal.runtime.membership.fixed_coordinator import FORWARDED_SIGNALS, STOP_SIGNALS, STOP_WAIT
from shoal.runtime.protocol import control, stdio
from shoal.runtime.protocol.control import Bootstrap, JobResult
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.protocol.wire import ProtocolError


def run_job(make: "Callable[[], Job]") -> int:
    """Returns the job's exit status once nothing of it is left. Call it on the main thread."""

    async def run() -> int:
        return await make().run()

    return asyncio.run(run())


class Job(ABC):
    """Make it inside a running event loop."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._loop = asyncio.get_running_loop()
        self._screen = Screen(
            spec.output,
            spec.settings.log_level,
            self._answer,
            lambda: self._on_signal(signal.SIGPIPE),
        )
        self._stop_requested = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        self._chores: set[asyncio.Task[None]] = set()
        self._nodes: dict[int, tuple[DaemonProcess, asyncio.Task[None]]] = {}
        # The node of each worker that has asked something.
        self._askers: dict[int, int] = {}
        self._legacies: list[stdio.Legacy] = []

    async def run(self) -> int:
        for number in (*STOP_SIGNALS, *FORWARDED_SIGNALS):
            # Under nohup, a hang-up must stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._loop.add_signal_handler(number, self._note_signal, number)
        async with self._tasks:
            outcome = await self._supervise()
            await self._wind_up()
            for chore in self._chores:
                chore.cancel()
        outcome = self._conclude(outcome)
        await self._screen.close(outcome)
        if self._spec.run_folder and outcome.status:
            report = os.fsencode(outcome.reason) + b"\n" + outcome.last_words
            (self._spec.run_folder / run_folder.FAILURE).write_bytes(report)
        return outcome.status

    @abstractmethod
    async def _supervise(self) -> JobResult: ...

    @abstractmethod
    def _on_signal(self, number: int) -> None: ...

    @abstractmethod
    def _on_node_ended(self, id: int, reason: str) -> None: ...

    def _is_in_touch(self, id: int) -> bool:
        """Whether the node will end by itself."""
        return True

    @abstractmethod
    def _conclude(self, outcome: JobResult) -> JobResult:
        """The last word, once the daemons have gone."""

    def _in_background(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    async def _start_node(self, starter: Starter, bootstrap: Bootstrap) -> None:
        environment = self._screen.size_variables() | self._spec.environment
        program = control.Program(
            command=[os.fsencode(word) for word in self._spec.command],
            environment={os.fsencode(key): os.fsencode(text) for key, text in environment.items()},
            directory=os.getcwdb(),
            python=os.fsencode(sys.executable),
        )
        self._screen.announce(Notice(f"running {shlex.join(starter.command)}", logging.DEBUG))
        bootstrap = msgspec.structs.replace(
            bootstrap, host=starter.host, is_remote=starter.is_remote, program=program
        )
        allow_descriptors(0, len(self._nodes) + 1)
        id = bootstrap.node
        try:
            node = await DaemonProcess.start(starter, bootstrap)
        except OSError as error:
            self._on_node_ended(id, f"cannot run {starter.command[0]}: {error.strerror}")
            return
        self._nodes[id] = node, self._tasks.create_task(self._relay(id, node))
        self._in_background(self._watch(id, node))

    async def _relay(self, id: int, node: DaemonProcess) -> None:
        try:
            await node.relay_display(lambda received: self._show(id, received))
        except ProtocolError as error:
            self._on_node_ended(id, str(error))
            node.cut_off()

    async def _watch(self, id: int, node: DaemonProcess) -> None:
        self._on_node_ended(id, await node.wait())
        await asyncio.shield(self._nodes[id][1])
        del self._nodes[id]
        node.close()

    async def _show(self, id: int, received: list[stdio.Display]) -> None:
        self._askers |= {each.rank: id for each in received if isinstance(each, stdio.Request)}
        self._legacies += [each for each in received if isinstance(each, stdio.Legacy)]
        await self._screen.show(received)
        for message in received:
            if isinstance(message, stdio.Fetch | stdio.Return) and self._spec.run_folder:
                self._answer(run_folder.answer(self._spec.run_folder, message))

    async def _wind_up(self) -> None:
        nodes = [node for node, _ in self._nodes.values()]
        for id, (node, _) in self._nodes.items():
            if not self._is_in_touch(id):
                node.cut_off()
        # Like any program, wait for a slow reader of the output, unless the user wants out.
        shown = asyncio.gather(*(relay for _, relay in self._nodes.values()))
        impatience = asyncio.create_task(self._wait_for_impatience())
        watchdog = asyncio.create_task(self._watch_lingering_nodes())
        either: list[asyncio.Future[Any]] = [shown, impatience]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        impatience.cancel()
        watchdog.cancel()
        if not shown.done():
            self._screen.give_up()
        for node in nodes:
            node.abandon()
        await asyncio.gather(shown, *(node.wait() for node in nodes))

    async def _watch_lingering_nodes(self) -> None:
        """A daemon may be writing the last snapshot, or be frozen."""
        settings = self._spec.settings
        limit, patience = settings.elastic_timeout + STOP_WAIT, settings.grace_period + STOP_WAIT
        await asyncio.sleep(patience)
        if hosts := sorted(node.host for node, _ in self._nodes.values() if node.is_running):
            text = f"waiting for the daemon on {', '.join(hosts)} to exit; Ctrl-C ends it"
            self._screen.announce(Notice(text))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop_requested.wait(), limit)
        for node, _ in self._nodes.values():
            node.cut_off()

    async def _wait_for_impatience(self) -> None:
        await self._stop_requested.wait()
        await self._screen.wait_until_stuck()

    def _note_signal(self, number: int) -> None:
        if number in FORWARDED_SIGNALS:
            for node, _ in self._nodes.values():
                node.tell(stdio.Signal(number))
            return
        if number in STOP_SIGNALS:
            self._stop_requested.set()
        self._on_signal(number)

    def _answer(self, answer: stdio.Answer) -> None:
        if (id := self._askers[answer.rank]) in self._nodes:
            self._nodes[id][0].tell(answer)
