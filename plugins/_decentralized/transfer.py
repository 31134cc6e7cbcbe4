"""A put, accumulate or get that is under way."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from shoal.runtime import _core

_copier: ThreadPoolExecutor | None = None


class Transfer:
    """It has a part within the node, requests to other nodes, and something to do at the end."""

    __slots__ = ("_copying", "_error", "_queue", "conclude", "requests")

    def __init__(self, queue: _core.Queue) -> None:
        self._queue = queue
        self._copying: Future[None] | None = None
        self._error: Exception | None = None
        self.requests: list[int] = []
        self.conclude: Callable[[], None] | None = None

    def copy_in_background(self, copy: Callable[[], None]) -> None:
        """One thread runs these in order."""
        global _copier
        _copier = _copier or ThreadPoolExecutor(1, "shoal-windows")
        self._copying = _copier.submit(copy)

    @property
    def is_copying(self) -> bool:
        return self._copying is not None and not self._copying.done()

    def poll(self) -> bool:
        waits = (each for each in self.requests if self._queue.knows(each))
        if self.is_copying or not all(map(self._queue.poll, waits)):
            return False
        self.settle()
        return True

    def settle(self) -> None:
        """Waits for the end, and keeps any error for `wait`."""
        if self._copying and isinstance(error := self._copying.exception(), Exception):
            self._error = self._error or error
        while self.requests:
            try:
                self._queue.wait(self.requests[-1])
            except Exception as error:
                self._error = self._error or error
            self.requests.pop()
        conclude, self.conclude = self.conclude, None
        if conclude:
            conclude()

    @property
    def failure(self) -> BaseException | None:
        """As far as is known without waiting."""
        copying = self._copying
        return self._error or (copying.exception() if copying and copying.done() else None)

    def wait(self) -> None:
        self.settle()
        if self._error:
            raise self._error


def _forget_thread() -> None:
    global _copier
    _copier = None


os.register_at_fork(after_in_child=_forget_thread)
