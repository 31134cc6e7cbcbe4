"""Starts, signals and reaps a node's worker processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable

from shoal.runtime.daemon import descendants
from shoal.runtime.daemon.relay import OutputPipe, Relay

_TRACEBACK_STARTS = (b"Traceback (most recent call last)", b"Fatal Python error")
_TRACEBACK_LINKS = (b"During handling of the above", b"The above exception was the direct")
_TAIL_LINES = 10


class Workers:
    """Calls `on_exit(rank, status, last_words)` once per worker, even one that cannot start."""

    def __init__(self, relay: Relay, on_exit: Callable[[int, int, bytes], None]) -> None:
        self._relay = relay
        self._on_exit = on_exit
        self._running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._pipes: dict[int, tuple[OutputPipe, OutputPipe]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._kill_timers: list[asyncio.TimerHandle] = []
        self.all_exited = asyncio.Event()
        self.all_exited.set()

    def start(self, rank: int, command: list[bytes], environment: dict[bytes, bytes]) -> None:
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
            )
        except OSError as error:
            # The statuses that a shell gives.
            status = 127 if isinstance(error, FileNotFoundError) else 126
            self._on_exit(rank, status, b"cannot run %s: %s" % (command[0], _reason(error)))
            return
        assert process.stdout
        assert process.stderr
        self._running[process.pid] = (rank, process)
        self._pipes[rank] = (
            OutputPipe(rank, "stdout", process.stdout, self._relay),
            OutputPipe(rank, "stderr", process.stderr, self._relay),
        )
        self.all_exited.clear()

    def signal(self, number: int) -> None:
        """Signals the workers alone, since their children may have no handler."""
        for pid in self._running:
            os.kill(pid, number)

    def stop(self, number: int, grace_period: float) -> None:
        """Signals each worker's process group, as a terminal would, and later kills the worker."""
        for pid in self._running:
            # Without its group, the worker has moved to another and is killed below.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)
                os.killpg(pid, signal.SIGCONT)
        self._kill_timers.append(self._loop.call_later(grace_period, self.signal, signal.SIGKILL))

    def drain_output(self, rank: int) -> None:
        for pipe in self._pipes.get(rank, ()):
            pipe.drain()

    def clear_away(self) -> None:
        """Ends what the workers left running, once they have all exited."""
        descendants.end_all()
        while self._kill_timers:
            self._kill_timers.pop().cancel()
        while self._pipes:
            for pipe in self._pipes.popitem()[1]:
                pipe.close()

    def _reap(self) -> None:
        for pid, status in descendants.reap():
            if pid in self._running:
                rank, process = self._running.pop(pid)
                process.returncode = status
                self.drain_output(rank)
                self._on_exit(
                    rank, status, last_words(self._pipes[rank][1].tail) if status else b""
                )
        if not self._running:
            self.all_exited.set()


def last_words(stderr: bytes) -> bytes:
    """The last traceback with those that it chains to, or failing that the last few lines."""
    lines = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in stderr.rstrip().split(b"\n")]
    starts = [
        number
        for number, line in enumerate(lines)
        # The members of an exception group are tracebacks inside a traceback.
        if any(mark in line for mark in _TRACEBACK_STARTS) and not line.lstrip().startswith(b"|")
    ]
    if not starts:
        return b"\n".join(lines[-_TAIL_LINES:])
    first = starts.pop()
    while starts and any(link in lines[max(first - 2, 0)] for link in _TRACEBACK_LINKS):
        first = starts.pop()
    return b"\n".join(lines[first:])


def _reason(error: OSError) -> bytes:
    return (error.strerror or str(error)).encode()
