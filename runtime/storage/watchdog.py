"""Says what is being waited for, on behalf of threads that are blocked in a call to storage."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shoal.runtime.base.threads import start_thread
from shoal.runtime.storage.files import Progress

_LOOK_INTERVAL = 1.0


@dataclass(eq=False)
class _Wait:
    subject: str
    progress: Progress
    patience: float
    only_if_stuck: bool
    since: float
    done: int = 0


class Watchdog:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._waits: set[_Wait] = set()
        start_thread(self._watch)

    @contextlib.contextmanager
    def watching(
        self, subject: str, patience: float, only_if_stuck: bool = False
    ) -> Iterator[Progress]:
        """Speaks every `patience` seconds."""
        wait = _Wait(subject, Progress(), patience, only_if_stuck, time.monotonic())
        self._waits.add(wait)
        try:
            yield wait.progress
        finally:
            self._waits.discard(wait)

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_INTERVAL)
            for wait in list(self._waits):
                now, progress = time.monotonic(), wait.progress
                if wait.only_if_stuck and progress.done != wait.done:
                    wait.since, wait.done = now, progress.done
                if now - wait.since >= wait.patience:
                    wait.since = now
                    amount = f" ({progress})" if progress.total else ""
                    self._warn(f"still waiting for {wait.subject}{amount}")
