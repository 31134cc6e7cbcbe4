"""Everything that the user sees of a job, as the event loop drives it."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shoal.launcher.output.blocking import BlockingThread
from shoal.launcher.output.console import Console, prefix
from shoal.launcher.output.debugging import DebuggerTurns, read_line
from shoal.launcher.output.files import OutputFiles
from shoal.launcher.output.torchrun_logs import LogFiles, LogSpec
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.stdio import Answer, Display, Notice, Output, Prompt

# A write that takes this many seconds has a reader that is not reading.
_STUCK_AFTER = 1.0


@dataclass(frozen=True)
class OutputSpec:
    # None is all.
    shown_ranks: frozenset[int] | None
    # The number of ranks to leave room for in prefixes and file names.
    size: int
    timestamps: bool
    folder: Path | None
    logs: LogSpec


class Screen:
    """`on_reader_gone` is called when output can no longer be written, as after `| head`."""

    def __init__(
        self,
        spec: OutputSpec,
        log_level: int,
        send_answer: Callable[[Answer], None],
        on_reader_gone: Callable[[], None],
    ) -> None:
        self._shown_ranks = spec.shown_ranks
        self._last_rank = max(self._shown_ranks or [spec.size - 1])
        self._log_level = log_level
        self._logs = spec.logs
        self._files: list[OutputFiles | LogFiles] = []
        if spec.folder:
            self._files.append(OutputFiles(spec.folder, spec.size))
        if spec.logs.folder:
            self._files.append(LogFiles(spec.logs.folder, spec.logs))
        self._on_reader_gone = on_reader_gone
        self._loop = asyncio.get_running_loop()
        self._console = Console(spec.timestamps)
        self._writer = BlockingThread()
        self._reader = BlockingThread()
        self._writes: set[asyncio.Future[None]] = set()
        self._given_up = False
        self._debuggers = DebuggerTurns(self._ask, send_answer)
        self._debugging = asyncio.create_task(self._debuggers.run())

    def size_variables(self) -> dict[str, str]:
        """Tells progress bars, which see only a pipe, how much room there is."""
        size = self._console.size()
        if size is None:
            return {}
        room = size.columns - len(prefix(self._last_rank, "stdout")) - 1
        return {"COLUMNS": str(max(room, 20)), "LINES": str(size.lines)}

    async def show(self, messages: list[Display]) -> None:
        if outputs := [message for message in messages if isinstance(message, Output)]:
            await asyncio.wait([self._write(lambda: self._show_outputs(outputs))])
        for message in messages:
            if isinstance(message, Notice):
                self.announce(message)
            elif isinstance(message, Prompt):
                await self._debuggers.add(message)

    def announce(self, notice: Notice) -> None:
        if notice.level >= self._log_level:
            self._write(lambda: self._console.say(b"shoal: " + os.fsencode(notice.text)))

    async def wait_until_stuck(self) -> None:
        while True:
            earlier = set(self._writes)
            await asyncio.sleep(_STUCK_AFTER)
            if earlier & self._writes:
                return

    def give_up(self) -> None:
        """Discards all further output."""
        self._given_up = True
        for write in self._writes:
            write.cancel()

    async def close(self, outcome: JobResult) -> None:
        """Ends with the job's first failure, if it had one."""
        self._debugging.cancel()
        writes = [self._write(self._console.finish)]
        if outcome.reason:
            report = b"shoal: " + os.fsencode(outcome.reason)
            if outcome.last_words:
                report += b"\n" + outcome.last_words
            writes.append(self._write(lambda: self._console.say(report)))
        await asyncio.wait(writes)

    def _show_outputs(self, outputs: list[Output]) -> None:
        shown, wanted = self._shown_ranks, filter(self._logs.shows, outputs)
        self._console.show([output for output in wanted if shown is None or output.rank in shown])
        for files in self._files.copy():
            try:
                files.write(outputs)
            except OSError as error:
                # Losing the copy is no reason to lose the job.
                self._files.remove(files)
                self._console.say(os.fsencode(f"shoal: stopped copying the output: {error}"))

    async def _ask(self, text: bytes) -> bytes:
        self._write(lambda: self._console.prompt(text))
        line = await self._reader.call(read_line)
        echoed = os.isatty(0) and line.endswith(b"\n")
        self._write(lambda: self._console.end_prompt(echoed))
        return line

    def _write(self, action: Callable[[], None]) -> asyncio.Future[None]:
        if self._given_up:
            skipped: asyncio.Future[None] = self._loop.create_future()
            skipped.cancel()
            return skipped
        write = self._writer.call(action)
        self._writes.add(write)
        write.add_done_callback(self._on_written)
        return write

    def _on_written(self, write: asyncio.Future[None]) -> None:
        self._writes.remove(write)
        if not write.cancelled():
            try:
                write.result()
            except OSError as error:
                if not isinstance(error, BrokenPipeError):
                    with contextlib.suppress(OSError):
                        os.write(
                            2, os.fsencode(f"shoal: cannot write the output: {error.strerror}\n")
                        )
                self._on_reader_gone()
