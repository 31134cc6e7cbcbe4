"""Ends the daemon on an exception that nobody catches, in any thread, task or callback."""

import asyncio
import contextlib
import threading
import traceback
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

# The event loop keeps only weak references to its tasks.
_running: set[asyncio.Task[Any]] = set()


class DaemonFailure(Exception):
    """Its text is all that the user needs."""


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """For a task that nobody awaits, whose exception would otherwise stay in it."""

    def finish(task: asyncio.Task[T]) -> None:
        _running.discard(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(finish)
    return task


async def raise_the_first() -> NoReturn:
    """Run this beside the daemon's other duties."""
    loop, failures = asyncio.get_running_loop(), asyncio.Queue[BaseException]()

    def on_thread_failure(failure: threading.ExceptHookArgs) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(failures.put_nowait, failure.exc_value or RuntimeError())

    def on_loop_failure(_: object, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            failures.put_nowait(context["exception"])
        else:  # asyncio's remarks, as on a connection that a stranger has reset.
            loop.default_exception_handler(context)

    threading.excepthook = on_thread_failure
    loop.set_exception_handler(on_loop_failure)
    try:
        error = await failures.get()
    finally:  # Later ones are printed.
        threading.excepthook = threading.__excepthook__
        loop.set_exception_handler(None)
    if isinstance(error, DaemonFailure):
        raise error
    raise DaemonFailure("".join(traceback.format_exception(error)).rstrip())
