"""Starts, signals and reaps a node's worker processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import replace

import psutil

from shoal.runtime.base.settings import Settings
from shoal.runtime.daemon import descendants
from shoal.runtime.daemon.forks import Birth, ForkServer, Journal, can_fork
from shoal.runtime.daemon.relay import OutputPipe, Relay
from shoal.runtime.protocol.stdio import Notice, Output

_TRACEBACK_STARTS = (b"Traceback (most recent call last)", b"Fatal Python error")
_TRACEBACK_LINKS = (b"During handling of the above", b"The above exception was the direct")
_TAIL_LINES = 10
_PLACE = (b"HOROVOD_LOCAL_RANK", b"TORCHELASTIC_RESTART_COUNT")
# Much more would delay the exit, and so the replacement, on a machine that is busy.
_NICER = 8


class Workers:
    """Calls `on_exit(rank, status, last_words)` once per worker, even one that cannot start."""

    def __init__(
        self, relay: Relay, settings: Settings, on_exit: Callable[[int, int, bytes], None]
    ) -> None:
        self._relay = relay
        self._preload = ",".join(settings.preload)
        is_warm = settings.max_restarts and settings.warm_restarts and not settings.preload
        self._journal = Journal() if is_warm else None
        self._on_exit = on_exit
        # Each worker's rank by its process id. A Popen must be told that it has been reaped.
        self._running: dict[int, int] = {}
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        self._groups: dict[int, int] = {}
        self._pipes: dict[int, tuple[OutputPipe, OutputPipe]] = {}
        self._forks: ForkServer | None = None
        self._doomed: set[int] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._kill_timers: dict[int | None, asyncio.TimerHandle] = {}
        self.all_exited = asyncio.Event()
        self.all_exited.set()

    @property
    def is_stopping(self) -> bool:
        return None in self._kill_timers

    def start(self, rank: int, command: list[bytes], environment: dict[bytes, bytes]) -> None:
        for pipe in self._pipes.get(rank, ()):
            pipe.close()
        (stdout, to_stdout), (stderr, to_stderr) = os.pipe(), os.pipe()
        place = [int(environment[name]) for name in _PLACE]
        self._pipes[rank] = (
            OutputPipe(Output(rank, "stdout", b"", *place), os.fdopen(stdout, "rb"), self._relay),
            OutputPipe(Output(rank, "stderr", b"", *place), os.fdopen(stderr, "rb"), self._relay),
        )
        self._doomed.discard(rank)
        try:
            self._bear(Birth(rank, command, environment, [to_stdout, to_stderr]))
        finally:
            os.close(to_stdout)
            os.close(to_stderr)

    def signal(self, number: int) -> None:
        """Signals the workers alone, since their children may have no handler."""
        for pid in self._running:
            os.kill(pid, number)

    def stop(self, number: int, grace_period: float, with_children: bool) -> None:
        """Signals each worker, or its process group as a terminal would, and later kills it."""
        if self._forks and self._forks.unborn:
            self._doomed.update(birth.label for birth in self._forks.unborn)
            os.kill(self._forks.process.pid, signal.SIGKILL)
        for pid in self._running:
            _wake_with(number, pid, with_children)
        if None not in self._kill_timers:
            self._kill_timers[None] = self._loop.call_later(
                grace_period, self.signal, signal.SIGKILL
            )

    def terminate(self, rank: int, grace_period: float) -> None:
        """The same for one worker."""
        for pid in [pid for pid, each in self._running.items() if each == rank]:
            _wake_with(signal.SIGTERM, pid, with_children=True)
        self.end(rank, grace_period)

    def end(self, rank: int, grace_period: float) -> None:
        """Kills one worker, unless it has exited by then."""
        pid = next((pid for pid, each in self._running.items() if each == rank), None)
        if pid is None:
            self._doomed.add(rank)
            return
        if earlier := self._kill_timers.get(pid):
            earlier.cancel()
        self._kill_timers[pid] = self._loop.call_later(grace_period, os.kill, pid, signal.SIGKILL)

    def demote(self, rank: int) -> None:
        """Lets other processes go ahead of the kernel's work on a dead worker's memory."""
        with contextlib.suppress(KeyError, OSError):
            os.setpriority(
                os.PRIO_PGRP, self._groups[rank], os.getpriority(os.PRIO_PROCESS, 0) + _NICER
            )

    def end_children(self, rank: int) -> None:
        """Call this from `on_exit`, for what the worker left in its process group."""
        with contextlib.suppress(KeyError, ProcessLookupError, PermissionError):
            os.killpg(self._groups.pop(rank), signal.SIGTERM)

    def frozen(self) -> list[int]:
        """The workers that a signal has stopped."""
        return [
            rank
            for pid, rank in self._running.items()
            if psutil.Process(pid).status() == psutil.STATUS_STOPPED
        ]

    def drain_output(self, rank: int) -> None:
        for pipe in self._pipes.get(rank, ()):
            pipe.drain()

    def clear_away(self, for_a_restart: bool = False) -> None:
        """Ends what the workers left running, once they have all exited."""
        if self._forks and not for_a_restart:
            self._journal = None
            self._forks.process.kill()
        descendants.end_all(self._forks.process.pid if self._forks and for_a_restart else None)
        if self._forks and self._forks.process.poll() is not None:
            self._close_forks(self._forks, -signal.SIGKILL)
        while self._kill_timers:
            self._kill_timers.popitem()[1].cancel()
        while self._pipes:
            for pipe in self._pipes.popitem()[1]:
                pipe.close()

    def _bear(self, birth: Birth) -> None:
        try:
            self._spawn(birth)
            self.all_exited.clear()
        except OSError as error:
            # The statuses that a shell gives.
            status = 127 if isinstance(error, FileNotFoundError) else 126
            words = b"cannot run %s: %s" % (birth.command[0], _reason(error))
            self._on_exit(birth.label, status, words)

    def _spawn(self, birth: Birth) -> None:
        journal = self._journal if can_fork(birth.command) else None
        if not self._forks and (modules := journal.path if journal else self._preload):
            self._forks = ForkServer(birth.command, birth.environment, modules, self._on_birth)
        if journal:
            variables = birth.environment | journal.variables_for(birth.environment)
            birth = replace(birth, environment=variables)
        is_warm = journal and not journal.is_empty
        if self._forks and (self._preload or (is_warm and self._forks.suits(birth.environment))):
            self._forks.fork(birth)
            return
        process = subprocess.Popen(
            birth.command,
            env=birth.environment,
            stdin=subprocess.DEVNULL,
            stdout=birth.outputs[0],
            stderr=birth.outputs[1],
            process_group=0,
        )
        self._started[process.pid] = process
        self._on_birth(birth.label, process.pid)

    def _on_birth(self, rank: int, pid: int) -> None:
        self._running[pid], self._groups[rank] = rank, pid
        if rank in self._doomed:
            os.kill(pid, signal.SIGKILL)

    def _close_forks(self, forks: ForkServer, status: int) -> None:
        unborn, self._forks, forks.process.returncode = forks.unborn, None, status
        if self._journal and not self.is_stopping:  # Nobody asked for it, so it must fail no one.
            self._journal = None
            self._relay.send(Notice("the process for warm restarts has ended; they will be cold"))
            while unborn:
                self._bear(unborn.pop(0))
        words = last_words(forks.close())
        for birth in unborn:
            self._groups.pop(birth.label, None)
            self._on_exit(birth.label, status or 1, words)

    def _reap(self) -> None:
        for pid, status in descendants.reap():
            if self._forks:
                self._forks.collect()
                if pid == self._forks.process.pid:
                    self._close_forks(self._forks, status)
            if pid in self._started:
                self._started.pop(pid).returncode = status
            if timer := self._kill_timers.pop(pid, None):
                timer.cancel()
            if (rank := self._running.pop(pid, None)) is not None:
                self.drain_output(rank)
                self._on_exit(
                    rank, status, last_words(self._pipes[rank][1].tail) if status else b""
                )
        if not self._running and not (self._forks and self._forks.unborn):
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


def _wake_with(number: int, pid: int, with_children: bool) -> None:
    # Without its group, the worker has moved to another, and is killed after the grace period.
    with contextlib.suppress(ProcessLookupError):
        for each in (number, signal.SIGCONT):
            (os.killpg if with_children else os.kill)(pid, each)


def _reason(error: OSError) -> bytes:
    return (error.strerror or str(error)).encode()
