"""Runs operations of several requests, with arithmetic between them, behind the script.

A *job* is a generator that yields each request's handle, and is sent its result. One thread takes
all jobs forward in turn, so ranks may start them in any order.
"""

import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from shoal._collectives import session
from shoal.runtime.base.errors import PeerLost

T = TypeVar("T")
Job = Generator[int, Any, T]

# Seconds between looks at the requests: a share of the time since one last finished, within limits.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 16, 0.0001, 0.005


class Task(Generic[T]):
    """It ends when all its jobs have, or one fails. `then` may be called on any thread.

    If it `is_owed`, slower ranks need this one's part in it, so the process stays for that.
    """

    def __init__(
        self, *jobs: Job[T], then: Callable[[], object] | None = None, is_owed: bool = False
    ) -> None:
        self.is_done, self._is_owed = False, is_owed
        self._error: Exception | None = None
        self._queue, self._then = session.queue, then
        self._jobs = jobs
        self._handles: dict[Job[T], int | None] = dict.fromkeys(jobs)
        self._results: dict[Job[T], T] = {}
        _driver.add(self)

    @property
    def has_succeeded(self) -> bool:
        return self.is_done and not self._error

    def wait(self) -> list[T]:
        """Returns each job's result."""
        if not self.is_done:
            _driver.finish(self)
        if self._error:
            raise self._error
        return [self._results[job] for job in self._jobs]

    def wait_unless(self, gives_up: Callable[[], bool]) -> None:
        if not self.is_done:
            _driver.finish(self, gives_up)

    def _advance(self) -> bool:
        has_moved = False
        try:
            for job, handle in list(self._handles.items()):
                if handle is None or self._queue.poll(handle):
                    has_moved = True
                    self._resume(job, None if handle is None else self._queue.wait(handle))
        except Exception as error:
            self._end(error)
        if not (self._handles or self.is_done):
            self._end(None)
        return has_moved or self.is_done

    def _resume(self, job: Job[T], result: object) -> None:
        try:
            self._handles[job] = job.send(result)
        except StopIteration as end:
            self._results[job] = end.value
            del self._handles[job]

    def _rest(self) -> None:
        """Inside the core, where the time counts as waiting for other ranks."""
        if (handle := next(iter(self._handles.values()), None)) is not None:
            self._queue.finishes_within(handle, 10 * _SHORTEST_PAUSE)

    def _end(self, error: Exception | None) -> None:
        self._error, self._handles, self.is_done = error, {}, True
        if self._then:
            self._then()


def result_of(handle: int) -> Job[Any]:
    return (yield handle)


class _Driver:
    def __init__(self) -> None:
        self._tasks: list[Task[Any]] = []
        # Whoever holds it takes the jobs forward.
        self._turn = threading.RLock()
        self._has_work = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, task: Task[Any]) -> None:
        self._tasks.append(task)
        self._has_work.set()
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="shoal-jobs", daemon=True)
            self._thread.start()

    def finish(self, task: Task[Any], gives_up: Callable[[], bool] = bool) -> None:
        with self._turn:
            while not (task.is_done or gives_up()):
                if not self._advance():
                    task._rest()

    def finish_owed(self) -> None:
        """Unless the script has failed, which the other ranks should hear at once."""
        if hasattr(sys, "ps1") or not hasattr(sys, "last_value"):
            for task in [each for each in self._tasks if each._is_owed]:
                self.finish(task)

    def drop_all(self) -> None:
        """No job touches the script's memory after this."""
        with self._turn:
            while self._tasks:
                self._tasks.pop()._end(PeerLost("its generation has ended"))

    def _advance(self) -> bool:
        has_moved = False
        for task in list(self._tasks):
            has_moved |= task._advance()
            if task.is_done:
                self._tasks.remove(task)
        return has_moved

    def _serve(self) -> None:
        moved_at = time.monotonic()
        while True:
            self._has_work.clear()
            with self._turn:
                has_moved = self._advance()
            if has_moved:
                moved_at = time.monotonic()
            else:
                pause = max(_PAUSE_SHARE * (time.monotonic() - moved_at), _SHORTEST_PAUSE)
                self._has_work.wait(min(pause, _LONGEST_PAUSE) if self._tasks else None)


_driver = _Driver()
# First, since the other callbacks may put new values into that memory.
session.after_rendezvous.insert(0, _driver.drop_all)
session.after_shutdown.insert(0, _driver.drop_all)
session.before_shutdown.append(_driver.finish_owed)
