"""Collectives on Python objects. Unpickling runs code, so the ranks of a job trust each other."""

import pickle
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from shoal._collectives import session
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._collectives.team import team_of
from shoal.runtime.base.errors import HorovodInternalError

T = TypeVar("T")

# The payload's length, and whether it is an error message in place of a pickle.
_HEADER = struct.Struct("=Q?")


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Returns the root's object on every rank. What the others pass is ignored."""
    if session.rank() == root_rank:
        share_bytes(lambda: cloudpickle.dumps(obj), root_rank, name, process_set)
        return obj
    received: T = pickle.loads(share_bytes(None, root_rank, name, process_set))
    return received


def allgather_object(
    obj: T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[T]:
    """Returns every rank's object, in rank order."""
    payloads = _gather(lambda: cloudpickle.dumps(obj), name, "object", process_set)
    return [pickle.loads(payload) for payload in payloads.values()]


def share_bytes(
    produce: Callable[[], bytes] | None,
    root_rank: int,
    name: str | None,
    process_set: ProcessSet = global_process_set,
) -> memoryview:
    """Returns what the root's `produce` returns. If that raises, so does every rank."""
    if root_rank not in range(session.size()):
        raise ValueError(
            f"root_rank is {root_rank}, but the job has ranks 0 to {session.size() - 1}"
        )
    if root_rank not in members_of(process_set):
        raise ValueError(f"root_rank is {root_rank}, which is not in {process_set}")
    # As an allgather to which only the root adds anything, it needs no round to agree on a size.
    return _gather(produce or bytes, name, f"object from rank {root_rank}", process_set)[root_rank]


def _gather(
    produce: Callable[[], bytes], name: str | None, alias: str, process_set: ProcessSet
) -> dict[int, memoryview]:
    """Each member's bytes, by its rank."""
    ranks, failure = members_of(process_set), None
    try:
        payload = produce()
    except Exception as error:
        # The other ranks are waiting, so they hear of it first.
        failure, payload = error, repr(error).encode(errors="replace")
    framed = _HEADER.pack(len(payload), failure is not None) + payload
    if process_set is global_process_set:
        gathered: Any = session.queue.allgather(framed, name, alias, None, True)
    else:
        gathered = team_of(ranks).gather_bytes(framed, name, alias)
    if failure is not None:
        raise failure
    rest = memoryview(gathered)
    payloads = {}
    for rank in ranks:
        length, failed = _HEADER.unpack_from(rest)
        payloads[rank] = rest[_HEADER.size : _HEADER.size + length]
        rest = rest[_HEADER.size + length :]
        if failed:
            message = str(payloads[rank], errors="replace")
            raise HorovodInternalError(f"rank {rank} could not pickle its object: {message}")
    return payloads
