"""What `breakpoint()` runs in a worker: pdb, talking to the launcher's terminal."""

import io
import pdb
import sys
from types import FrameType, TracebackType

from shoal.runtime.protocol.stdio import Prompt
from shoal.runtime.protocol.wire import MAX_MESSAGE_BYTES
from shoal.runtime.transport.link import DaemonLink


class _Terminal(io.StringIO):
    """Holds pdb's output back until it wants a line, so that several ranks can take turns."""

    def take_text(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        link = DaemonLink.from_environment()
        assert link
        text = self.take_text().encode(errors="backslashreplace")[-MAX_MESSAGE_BYTES // 2 :]
        try:
            return link.request(Prompt(link.rank, text)).decode(errors="replace")
        finally:
            link.close()


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        self.terminal = _Terminal()
        # Without nosigint, Ctrl-C after `continue` would re-enter the debugger and not end the job.
        super().__init__(stdin=self.terminal, stdout=self.terminal, nosigint=True)

    def interaction(self, frame: FrameType | None, traceback: TracebackType | None) -> None:
        try:
            super().interaction(frame, traceback)
        finally:
            sys.stdout.write(self.terminal.take_text())


def set_trace(*, header: str | None = None) -> None:
    debugger = _Debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))
