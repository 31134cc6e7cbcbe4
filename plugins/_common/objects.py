"""Collectives on Python objects. Unpickling runs code, so the ranks of a job trust each other."""

import pickle
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle

from shoal._common import session
from shoal.runtime.errors import HorovodInternalError

T = TypeVar("T")

# The payload's length, and whether it is an error message in place of a pickle.
_HEADER = struct.Struct("=Q?")


def broadcast_object(obj: T, root_rank: int = 0, name: str | None = None) -> T:
    """Returns the root's object on every rank. What the others pass is ignored."""
    if session.rank() == root_rank:
        share_bytes(lambda: cloudpickle.dumps(obj), root_rank, name)
        return obj
    received: T = pickle.loads(share_bytes(None, root_rank, name))
    return received


def allgather_object(obj: T, name: str | None = None) -> list[T]:
    """Returns every rank's object, in rank order."""
    return [
        pickle.loads(payload) for payload in _gather(lambda: cloudpickle.dumps(obj), name, None)
    ]


def share_bytes(
    produce: Callable[[], bytes] | None, root_rank: int, name: str | None
) -> memoryview:
    """Returns what the root's `produce` returns. If that raises, so does every rank."""
    if root_rank not in range(session.size()):
        raise ValueError(
            f"root_rank is {root_rank}, but the job has ranks 0 to {session.size() - 1}"
        )
    # As an allgather to which only the root adds anything, it needs no round to agree on a size.
    return _gather(produce or bytes, name, f"object from rank {root_rank}")[root_rank]


def _gather(produce: Callable[[], bytes], name: str | None, alias: str | None) -> list[memoryview]:
    failure = None
    try:
        payload = produce()
    except Exception as error:
        # The other ranks are waiting, so they hear of it first.
        failure, payload = error, repr(error).encode(errors="replace")
    framed = _HEADER.pack(len(payload), failure is not None) + payload
    gathered: Any = session.queue.allgather(framed, name, alias or "object", None, True)
    if failure is not None:
        raise failure
    rest = memoryview(gathered)
    payloads = []
    for rank in range(session.size()):
        length, failed = _HEADER.unpack_from(rest)
        payloads.append(rest[_HEADER.size : _HEADER.size + length])
        rest = rest[_HEADER.size + length :]
        if failed:
            message = str(payloads[-1], errors="replace")
            raise HorovodInternalError(f"rank {rank} could not pickle its object: {message}")
    return payloads
