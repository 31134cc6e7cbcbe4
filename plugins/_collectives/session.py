"""This process's place in the job. All plugins share it."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, cast

from shoal.runtime import _core
from shoal.runtime.base.errors import NotInitializedError
from shoal.runtime.base.ranks import Position, RankTable
from shoal.runtime.base.settings import Settings, read_settings
from shoal.runtime.client.arena import ArenaClient
from shoal.runtime.client.commits import CommitClient
from shoal.runtime.client.runtime import Runtime, expected_position
from shoal.runtime.protocol.inspection import Cause
from shoal.runtime.protocol.requests import (
    DAEMON_VARIABLE,
    ELASTIC_VARIABLE,
    RANK_VARIABLE,
    Stage,
    StageName,
)

if TYPE_CHECKING:
    from shoal.runtime.engines.ledger import Ledger
    from shoal.runtime.engines.worker import WorkerEngines

_NOT_INITIALIZED = "Shoal is not initialized; call init() first"
_FORKED = "a forked child, such as a DataLoader worker, cannot take part in collectives"
_LATE = (
    "this worker started while the others were training, and joins them only in elastic.run; "
    "move this collective into that function"
)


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
# Whether the express lane is worth a try.
is_express = False
# Outlives the runtime in a forked child, where datasets still ask for the rank.
_position: Position | None = None
_has_joined = False
_commits: CommitClient | None = None
_arena: ArenaClient | None = None
_lock = threading.RLock()
# What other modules want done at those moments.
before_barrier: list[Callable[[], None]] = []
after_rendezvous: list[Callable[[], None]] = []
before_leaving: list[Callable[[], None]] = []
before_shutdown: list[Callable[[], None]] = []
after_shutdown: list[Callable[[], None]] = []
on_urgency: list[Callable[[], None]] = []


def init() -> None:
    """Does nothing if this process is in the job."""
    global _position, queue
    with _lock:
        if _position is None and is_late():
            _position, queue = expected_position(), cast(_core.Queue, _NoQueue(_LATE))
        elif _position is None:
            rendezvous()


def shutdown() -> None:
    """Leaves the job and discards all handles. It runs at exit. All ranks may `init()` again."""
    global _position
    with _lock:
        if _runtime is not None or is_late():
            for callback in before_shutdown:
                callback()
            _position = None
            _leave()
            for callback in after_shutdown:
                callback()


def suspend() -> None:
    """Until `resume()`, communication raises ValueError. What is in flight goes on."""
    global queue
    _require_runtime()
    queue = cast(_core.Queue, _NoQueue("Shoal is suspended; call resume() first"))


def resume() -> None:
    global queue
    queue = _require_runtime().queue


def rendezvous() -> None:
    """Joins the next generation. Until that succeeds, the rank functions stay as they are."""
    global _runtime, _position, _has_joined, queue, engine_devices, host_uses_queue, is_express
    with _lock:
        lasting = settings()
        _leave()
        _runtime, _has_joined = Runtime(lasting, note_urgency), True
        _position, queue = _runtime.position, _runtime.queue
        engine_devices = _runtime.engine_devices
        host_uses_queue = "cpu" not in engine_devices
        is_express = host_uses_queue and _runtime.place_in_node[1] == _position.size
        for callback in after_rendezvous:
            callback()


def _leave() -> None:
    global _runtime, queue
    for callback in before_leaving:
        callback()
    runtime, _runtime, queue = _runtime, None, cast(_core.Queue, _NoQueue(_NOT_INITIALIZED))
    if runtime:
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


def is_homogeneous() -> bool:
    """Whether all machines hold equally many ranks, and consecutive ones."""
    position = _require_position()
    if _runtime is None:
        return position.size == position.local_size * position.machine_size
    return machines() == RankTable.filling([len(machines().nodes[0])] * position.machine_size)


def machines() -> RankTable:
    return _require_runtime().machines


def nodes() -> RankTable:
    """The ranks by daemon. Settings may make `machines` differ from it."""
    return _require_runtime().generation.table


def engines() -> "WorkerEngines":
    return _require_runtime().engines()


def count_step() -> None:
    if _runtime is not None:
        _runtime.queue.count_step()


def waited() -> float:
    """The seconds that this rank has spent waiting for others in this generation."""
    runtime = _require_runtime()
    return runtime.queue.segment.counters()[runtime.place_in_node[0]][1] / 1e9


def report_share(fraction: float) -> None:
    """Of each global batch, for `shoal status`."""
    if _runtime is not None:
        _runtime.report_share(fraction)


def has_joined() -> bool:
    return _runtime is not None


def is_elastic() -> bool:
    return ELASTIC_VARIABLE in os.environ


def is_late() -> bool:
    return not _has_joined and os.environ.get(ELASTIC_VARIABLE) == "late"


def is_asked_to_regroup() -> bool:
    return _require_runtime().is_asked_to_regroup


def note_urgency() -> None:
    """This process is about to be ended. Any thread may call it."""
    for callback in list(on_urgency):
        callback()


def is_urged() -> bool:
    return _require_runtime().is_urged


def has_aborted() -> bool:
    return abort_cause() is not None


def abort_cause() -> _core.AbortCause | None:
    ending = _runtime.queue.segment.ending() if _runtime else None
    return ending[0] if ending else None


def ledger() -> "Ledger | None":
    """Of the results of a GPU's engine, if this generation has used one."""
    return _runtime.ledger if _runtime else None


def engine_failure() -> Exception | None:
    """An error of this rank's engine that has ended the generation, and that is no fault."""
    return _runtime.engine_failure if _runtime else None


def generation() -> int:
    return _require_runtime().generation.number


def cause_of_generation() -> tuple[Cause, str]:
    """With the hosts that were drained."""
    generation = _require_runtime().generation
    return generation.cause, generation.drained


def place_in_node() -> tuple[int, int]:
    """This rank's number among those that share its daemon, and how many they are."""
    return _require_runtime().place_in_node


def settings() -> Settings:
    return _runtime.settings if _runtime else read_settings(os.environ)


def commits() -> CommitClient:
    global _commits
    _require_position()
    address = _runtime.daemon_address if _runtime else os.environ.get(DAEMON_VARIABLE)
    if _commits is None or _commits.daemon_address != address:
        _commits = CommitClient(address, settings())
    return _commits


def arena() -> ArenaClient:
    global _arena
    address = _require_runtime().daemon_address
    if _arena is None or _arena.daemon_address != address:
        if _arena:
            _arena.close()
        _arena = ArenaClient(address)
    return _arena


def report(stage: StageName, mark: int = 0) -> None:
    """Tells the daemon where this worker is in `elastic.run`."""
    _require_position()
    if is_elastic():
        commits().tell(Stage(int(os.environ[RANK_VARIABLE]), stage, mark))


def _require_runtime() -> Runtime:
    if _runtime is None:
        reason = _NOT_INITIALIZED if _position is None else _LATE if is_late() else _FORKED
        raise NotInitializedError(reason)
    return _runtime


def _require_position() -> Position:
    if _position is None:
        raise NotInitializedError(_NOT_INITIALIZED)
    return _position


def _after_fork_in_child() -> None:
    global _runtime, _lock, queue
    _lock = threading.RLock()
    if _commits:
        _commits.close()
    if _runtime is not None:
        _runtime.disown()
        _runtime, queue = None, cast(_core.Queue, _NoQueue(_FORKED))


atexit.register(shutdown)
os.register_at_fork(after_in_child=_after_fork_in_child)
