"""This process's place in the job. All plugins share it."""

import atexit
import os
import threading
from typing import TYPE_CHECKING, NoReturn, cast

from shoal.runtime import _core
from shoal.runtime.client.runtime import Runtime
from shoal.runtime.control.ranks import Position
from shoal.runtime.errors import NotInitializedError

if TYPE_CHECKING:
    from shoal.runtime.engines.worker import WorkerEngines

_NOT_INITIALIZED = "Shoal is not initialized; call init() first"
_FORKED = "a forked child, such as a DataLoader worker, cannot take part in collectives"


class _NoQueue:
    """Stands in for the queue outside a job, which spares every collective a check."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else NotInitializedError)(self._reason)


queue = cast(_core.Queue, _NoQueue(_NOT_INITIALIZED))
_runtime: Runtime | None = None
# The device types whose tensors an engine in each worker moves, and whether the host is one.
engine_devices: frozenset[str] = frozenset()
host_uses_queue = True
# Outlives the runtime in a forked child, where datasets still ask for the rank.
_position: Position | None = None
_lock = threading.RLock()


def init() -> None:
    """Joins the job, and waits until every rank has. Calling it again does nothing.

    In a process that no launcher started, the job is that process alone.
    """
    global _runtime, _position, queue, engine_devices, host_uses_queue
    with _lock:
        if _position is None:
            _runtime = Runtime()
            _position, queue = _runtime.position, _runtime.queue
            engine_devices = _runtime.engine_devices
            host_uses_queue = "cpu" not in engine_devices


def shutdown() -> None:
    """Leaves the job and discards all handles. It runs at exit. All ranks may `init()` again."""
    global _runtime, _position, queue
    with _lock:
        if _runtime is not None:
            runtime, _runtime, _position = _runtime, None, None
            queue = cast(_core.Queue, _NoQueue(_NOT_INITIALIZED))
            runtime.leave()


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` has not since."""
    return _position is not None


def rank() -> int:
    """This process's number in the job, from 0 to `size() - 1`."""
    return _require_position().rank


def size() -> int:
    """The number of ranks in the job."""
    return _require_position().size


def local_rank() -> int:
    """This process's number on its machine. Use it to pick a GPU."""
    return _require_position().local_rank


def local_size() -> int:
    """The number of ranks on this machine."""
    return _require_position().local_size


def machine_rank() -> int:
    """This machine's number in the job."""
    return _require_position().machine_rank


def machine_size() -> int:
    """The number of machines in the job."""
    return _require_position().machine_size


def cross_rank() -> int:
    """This machine's number among those that have this local rank."""
    return _require_position().cross_rank


def cross_size() -> int:
    """The number of machines that have this local rank."""
    return _require_position().cross_size


def engines() -> "WorkerEngines":
    if _runtime is None:
        raise NotInitializedError(_NOT_INITIALIZED if _position is None else _FORKED)
    return _runtime.engines()


def _require_position() -> Position:
    if _position is None:
        raise NotInitializedError(_NOT_INITIALIZED)
    return _position


def _after_fork_in_child() -> None:
    global _runtime, _lock, queue
    _lock = threading.RLock()
    if _runtime is not None:
        _runtime.disown()
        _runtime, queue = None, cast(_core.Queue, _NoQueue(_FORKED))


atexit.register(shutdown)
os.register_at_fork(after_in_child=_after_fork_in_child)
