"""Cuts a worker's byte stream into lines."""

import re

# A longer line is broken, so that output without newlines cannot pile up in the launcher.
MAX_LINE_BYTES = 1 << 20

_ENDED = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_CONTROLS = re.compile(rb"(\r|\n|\x1b\[1?A)")
_UNFINISHED_CONTROL = re.compile(rb"\x1b(\[1?)?\Z")


class LogLines:
    """For a file or pipe. Every byte is kept, and a carriage return ends a line too."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Returns finished lines with their endings. Empty data ends the stream."""
        text = self._rest + data
        # A final carriage return waits, since a line feed may follow it.
        searched = len(text) - 1 if data and text.endswith(b"\r") else len(text)
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, searched)) + 1
        lines, self._rest = _ENDED.findall(text, 0, end), text[end:]
        if self._rest and (not data or len(self._rest) > MAX_LINE_BYTES):
            lines.append(self._rest + b"\n")
            self._rest = b""
        return lines


class TerminalLines:
    """For a terminal. `live` holds the rows that the worker may still redraw.

    A progress bar redraws its row after a carriage return. Nested bars also step down with a line
    feed and back up with an escape code, so once a stream has done that, its bars stay live.
    """

    def __init__(self) -> None:
        self.live = [b""]
        self._cursor = 0
        self._returned = False
        self._redrawn = False
        self._depth = 0
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the rows that are now final, without endings. Empty data ends the stream."""
        if not data:
            final = [row for row in (*self.live[:-1], self.live[-1] + self._rest) if row.strip()]
            self.live, self._cursor, self._rest = [b""], 0, b""
            return final
        text = self._rest + data
        cut = match.start() if (match := _UNFINISHED_CONTROL.search(text[-3:])) else None
        self._rest = b"" if cut is None else text[-3:][cut:]
        final = []
        for token in filter(None, _CONTROLS.split(text.removesuffix(self._rest))):
            if token == b"\n":
                final += self._line_feed()
            elif token == b"\r":
                self._returned = True
            elif _CONTROLS.fullmatch(token):
                self._cursor_up()
            else:
                final += self._write(token)
        return final

    def _write(self, text: bytes) -> list[bytes]:
        if self._returned:
            self.live[self._cursor], self._returned, self._redrawn = b"", False, True
        self.live[self._cursor] += text
        return self._line_feed() if len(self.live[self._cursor]) > MAX_LINE_BYTES else []

    def _line_feed(self) -> list[bytes]:
        row = self.live[self._cursor]
        is_text = row and not self._redrawn and self._cursor == len(self.live) - 1
        self._cursor += 1
        if self._cursor == len(self.live):
            self.live.append(b"")
        count = max(0, self._cursor - (0 if is_text else self._depth))
        final, self.live = self.live[:count], self.live[count:]
        self._cursor -= count
        self._returned, self._redrawn = bool(self.live[self._cursor]), False
        return final

    def _cursor_up(self) -> None:
        if self._cursor == 0:
            self.live.insert(0, b"")
        else:
            self._cursor -= 1
        self._depth = max(self._depth, len(self.live) - 1 - self._cursor)
        self._returned = self._redrawn = True
