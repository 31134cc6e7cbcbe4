"""Keeps calls that can block for ever away from the event loop."""

import asyncio
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from shoal.runtime.base.threads import start_thread

T = TypeVar("T")


class BlockingThread:
    """Runs calls in order. Unlike an executor's thread, it does not keep the process alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        start_thread(self._serve)

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        result: Future[T] = Future()
        self._calls.put((function, result))
        return asyncio.wrap_future(result)

    def _serve(self) -> None:
        while True:
            function, result = self._calls.get()
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(function())
                except Exception as error:
                    result.set_exception(error)
