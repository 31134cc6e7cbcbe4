"""Carries out what ranks on other nodes ask of this node's tables."""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from shoal.runtime import _core
from shoal.runtime.base.errors import MismatchError
from shoal.runtime.protocol.p2p import Chunk, Label, reply_to
from shoal.runtime.protocol.tables import MARK, Request
from shoal.runtime.storage.shard_store import ShardStore, change

_ID_BYTES = 8
# Seconds to wait for a rank of this node to let go of a table, before seeing to other things.
_PATIENCE = 0.002
_DECODER = msgspec.msgpack.Decoder(Request)


@dataclass
class _Task:
    label: Label
    host: int
    data: bytearray = field(default_factory=bytearray)
    has_changed: bool = False


class TableService:
    """Requests run in the order in which they have arrived whole."""

    def __init__(self, shard_store: ShardStore) -> None:
        self._shard_store = shard_store
        self._arriving: dict[tuple[int, int], _Task] = {}
        self._whole: deque[_Task] = deque()
        self._receipts: list[tuple[int, int | None]] = []

    @property
    def is_blocked(self) -> bool:
        return bool(self._whole)

    def wants(self, label: Label) -> bool:
        return label.note.startswith(MARK) or (label.source, label.serial) in self._arriving

    def accept(self, chunk: Chunk) -> None:
        label = chunk.label
        key = (label.source, label.serial)
        task = (
            _Task(label, next(iter(chunk.recipients))) if label.opens else self._arriving.pop(key)
        )
        task.data += chunk.data
        self._receipts.append((label.source, chunk.number))
        if len(task.data) < label.total_bytes:
            self._arriving[key] = task
        else:
            self._whole.append(task)

    def advance(self) -> tuple[list[tuple[int, Chunk]], list[tuple[int, int | None]]]:
        """As the window service's."""
        replies: list[tuple[int, Chunk]] = []
        while self._whole:
            task, problem = self._whole[0], ""
            try:
                data = self._run(task)
            except _core.TableBusy:
                break
            except (MismatchError, ValueError, OSError) as error:
                data, problem = bytearray(), str(error)
            replies += reply_to(task.label, task.host, memoryview(data), problem)
            self._whole.popleft()
        receipts, self._receipts = self._receipts, []
        return replies, receipts

    def _run(self, task: _Task) -> bytearray:
        request = _DECODER.decode(task.label.note.removeprefix(MARK))
        table = self._shard_store.open(request.shard, request.spec).table
        if request.action == "list":
            return table.ids(request.start, request.count, _PATIENCE)
        data, end = memoryview(task.data), request.count * _ID_BYTES
        ids = data[:end].cast("q")
        if not task.has_changed:
            spec = request.rule.state_of(request.spec)
            state = self._shard_store.open(request.shard, spec).table if spec else None
            change(request, table, state, ids, data[end:], _PATIENCE)
            task.has_changed = True
        rows = bytearray(request.count * request.spec.row_bytes * request.reads)
        if request.reads:
            table.read(ids, rows, _PATIENCE)
        return rows
