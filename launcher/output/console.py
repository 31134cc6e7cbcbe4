"""Writes the ranks' lines to the launcher's own streams. Every call may block."""

import os
import re
import select
import time
from collections import defaultdict

from rich.cells import cell_len, set_cell_size

from shoal.launcher.output.lines import LogLines, TerminalLines
from shoal.runtime.protocol.stdio import Output, Stream

_DESCRIPTORS: dict[Stream, int] = {"stdout": 1, "stderr": 2}
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x1f\x7f-\x9f]")

_Source = tuple[int, Stream]


def prefix(rank: int, stream: Stream) -> bytes:
    """Horovod's, so that tools which read its logs read these."""
    return f"[{rank}]<{stream}>:".encode()


class Console:
    """On a terminal, unfinished rows such as progress bars stay below the finished lines."""

    def __init__(self, timestamps: bool) -> None:
        self._timestamps = timestamps
        capable = os.environ.get("TERM") != "dumb"
        self._terminals = [fd for fd in _DESCRIPTORS.values() if capable and os.isatty(fd)]
        self._logs: dict[_Source, LogLines] = defaultdict(LogLines)
        self._rows: dict[_Source, TerminalLines] = defaultdict(TerminalLines)
        self._rows_drawn = 0
        # Whether a log ends with a progress bar's redraw, to which `grep` would join the next line.
        self._is_in_bar = False
        # Rewritten after whatever interrupts it, while a debugger waits for input.
        self._prompt = b""

    def size(self) -> os.terminal_size | None:
        size = os.get_terminal_size(self._terminals[0]) if self._terminals else None
        return size if size and size.columns and size.lines else None

    def show(self, outputs: list[Output]) -> None:
        finished: dict[int, bytes] = defaultdict(bytes)
        for output in outputs:
            source = (output.rank, output.stream)
            descriptor = _DESCRIPTORS[output.stream]
            if descriptor in self._terminals:
                lines = [row + b"\n" for row in self._rows[source].feed(output.data)]
            else:
                lines = self._logs[source].feed(output.data)
            start = (time.asctime().encode() if self._timestamps else b"") + prefix(*source)
            finished[descriptor] += b"".join(start + line for line in lines)
        if written := finished.get(_DESCRIPTORS["stderr"]):
            self._is_in_bar = written.endswith(b"\r")
        self._write_above_live_rows(finished)

    def say(self, text: bytes) -> None:
        """Writes the launcher's own lines."""
        start, self._is_in_bar = b"\n" * self._is_in_bar, False
        self._write_above_live_rows({_DESCRIPTORS["stderr"]: start + text + b"\n"})

    def prompt(self, text: bytes) -> None:
        """Shows a debugger's text, and keeps its last line in view until `end_prompt`."""
        body, newline, last_line = text.rpartition(b"\n")
        self._erase_live_rows()
        _write(self._prompt_descriptor(), body + newline + last_line)
        self._prompt = last_line

    def end_prompt(self, echoed: bool) -> None:
        if self._prompt and not (echoed and self._terminals):
            _write(self._prompt_descriptor(), b"\n")
        self._prompt = b""

    def finish(self) -> None:
        """Writes out what is left of streams that never ended."""
        self.end_prompt(echoed=False)
        self.show([Output(*source, b"") for source in sorted({*self._logs, *self._rows})])

    def _prompt_descriptor(self) -> int:
        return self._terminals[0] if self._terminals else _DESCRIPTORS["stdout"]

    def _write_above_live_rows(self, finished: dict[int, bytes]) -> None:
        if self._prompt and not any(finished.values()):
            return
        self._erase_live_rows()
        if self._prompt:
            _write(self._prompt_descriptor(), b"\n")
        for descriptor, data in finished.items():
            _write(descriptor, data)
        if self._prompt:
            _write(self._prompt_descriptor(), self._prompt)
        elif self._terminals:
            self._draw_live_rows()

    def _erase_live_rows(self) -> None:
        if self._rows_drawn:
            _write(self._terminals[0], b"\r\x1b[%dA\x1b[J" % self._rows_drawn)
            self._rows_drawn = 0

    def _draw_live_rows(self) -> None:
        columns, height = self.size() or (80, 24)
        rows = [
            _fit(prefix(*source) + row, columns - 1)
            for source, lines in sorted(self._rows.items())
            for row in lines.live
            if row.strip()
        ]
        # A row that wraps or scrolls away could not be erased again.
        rows = rows[: height - 1]
        _write(self._terminals[0], b"".join(row + b"\n" for row in rows))
        self._rows_drawn = len(rows)


def _fit(row: bytes, columns: int) -> bytes:
    text = _ESCAPES.sub("", row[: 32 * columns].decode(errors="replace").expandtabs())
    return (set_cell_size(text, columns) if cell_len(text) > columns else text).encode()


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Another program made the shared descriptor non-blocking.
            select.select([], [descriptor], [])
