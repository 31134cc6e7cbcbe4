"""Runs one job: feeds the coordinator its events and carries out its actions."""

import asyncio
import logging
import os
import secrets
import shlex
import signal
import sys
from typing import Any

from shoal.launcher import run_folder
from shoal.launcher.node import Node
from shoal.launcher.output.screen import Screen
from shoal.launcher.spec import JobSpec
from shoal.runtime.control import coordinator as control
from shoal.runtime.control import messages
from shoal.runtime.control.channel import CoordinatorChannel
from shoal.runtime.control.messages import Notice
from shoal.runtime.control.wire import ProtocolError


def run_job(spec: JobSpec) -> int:
    """Returns the job's exit status once nothing of it is left. Call it on the main thread."""

    async def run() -> int:
        return await _Job(spec).run()

    return asyncio.run(run())


class _Job:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[control.Event] = asyncio.Queue()
        self._coordinator = control.Coordinator(
            spec.table,
            [starter.host for starter in spec.starters],
            spec.settings,
            secrets.token_hex(8),
            self._loop.time(),
        )
        self._channel = CoordinatorChannel()
        self._screen = Screen(spec, self._send_answer, self._on_reader_gone)
        self._stop_requested = asyncio.Event()

    async def run(self) -> int:
        for number in (*control.STOP_SIGNALS, *control.FORWARDED_SIGNALS):
            # Under nohup, a hang-up must stay ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                self._loop.add_signal_handler(number, self._on_signal, number)
        nodes = await self._start_nodes()
        async with asyncio.TaskGroup() as tasks:
            relays = [tasks.create_task(self._relay(*each)) for each in enumerate(nodes)]
            listeners = [tasks.create_task(self._watch(*each)) for each in enumerate(nodes)]
            listeners.append(tasks.create_task(self._receive_reports()))
            outcome = await self._coordinate()
            await self._wind_up(nodes, relays)
            for listener in listeners:
                listener.cancel()
        self._channel.close()
        await self._screen.close(outcome)
        if self._spec.run_folder and outcome.status:
            report = os.fsencode(outcome.reason) + b"\n" + outcome.last_words
            (self._spec.run_folder / run_folder.FAILURE).write_bytes(report)
        return outcome.status

    async def _start_nodes(self) -> list[Node]:
        spec = self._spec
        loopback = not any(starter.is_remote for starter in spec.starters)
        credentials = await self._channel.open(loopback)
        environment = self._screen.size_variables() | spec.environment
        program = messages.Program(
            command=[os.fsencode(word) for word in spec.command],
            environment={
                os.fsencode(key): os.fsencode(value) for key, value in environment.items()
            },
            directory=os.getcwdb(),
            python=os.fsencode(sys.executable),
        )
        nodes = []
        for index, starter in enumerate(spec.starters):
            self._screen.announce(Notice(f"running {shlex.join(starter.command)}", logging.DEBUG))
            bootstrap = messages.Bootstrap(
                node=index,
                nodes=len(spec.starters),
                settings=spec.settings,
                loopback=loopback,
                host=starter.host,
                is_remote=starter.is_remote,
                credentials=credentials,
                program=program,
            )
            nodes.append(await Node.start(starter, bootstrap))
        return nodes

    async def _relay(self, index: int, node: Node) -> None:
        try:
            await node.relay_display(self._show)
        except ProtocolError as error:
            self._events.put_nowait(control.NodeLost(index, str(error)))
            node.cut_off()

    async def _show(self, received: list[messages.Display]) -> None:
        await self._screen.show(received)
        for message in received:
            if isinstance(message, messages.Fetch | messages.Return) and self._spec.run_folder:
                self._send_answer(run_folder.answer(self._spec.run_folder, message))

    async def _coordinate(self) -> control.Outcome:
        while True:
            try:
                async with asyncio.timeout_at(self._coordinator.deadline):
                    event = await self._events.get()
            except TimeoutError:
                event = control.Tick()
            for action in self._coordinator.handle(event, self._loop.time()):
                match action:
                    case control.Send(node, order):
                        self._channel.send(node, order)
                    case Notice():
                        self._screen.announce(action)
                    case control.Outcome():
                        return action

    async def _wind_up(self, nodes: list[Node], relays: list[asyncio.Task[None]]) -> None:
        for index, node in enumerate(nodes):
            if not self._coordinator.is_in_touch(index):
                node.cut_off()
        # Like any program, wait for a slow reader of the output, unless the user wants out.
        shown = asyncio.gather(*relays)
        impatience = asyncio.create_task(self._wait_for_impatience())
        either: list[asyncio.Future[Any]] = [shown, impatience]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        impatience.cancel()
        if not shown.done():
            self._screen.give_up()
        for node in nodes:
            node.abandon()
        await asyncio.gather(shown, *(node.wait() for node in nodes))

    async def _wait_for_impatience(self) -> None:
        await self._stop_requested.wait()
        await self._screen.wait_until_stuck()

    async def _watch(self, index: int, node: Node) -> None:
        self._events.put_nowait(control.NodeLost(index, await node.wait()))

    async def _receive_reports(self) -> None:
        while True:
            self._events.put_nowait(control.Reported(*await self._channel.receive()))

    def _on_signal(self, number: int) -> None:
        if number in control.STOP_SIGNALS:
            self._stop_requested.set()
        self._events.put_nowait(control.Signalled(number))

    def _on_reader_gone(self) -> None:
        self._events.put_nowait(control.Signalled(signal.SIGPIPE))

    def _send_answer(self, answer: messages.Answer) -> None:
        self._channel.send(self._spec.table.node_of(answer.rank), answer)
