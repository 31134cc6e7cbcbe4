"""A shard's kept rows as a safetensors file, with `NAME.ids` and `NAME.rows` for each table."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from shoal.runtime.protocol.tables import ShardName, Spec
from shoal.runtime.storage.files import PIECE_BYTES
from shoal.runtime.storage.shard_store import PATIENCE, ShardStore, Stored

_ID_BYTES = _LENGTH_BYTES = 8
CODES = {"float32": "F32", "float64": "F64"}
# Each tensor's dtype, shape and size in bytes.
Entries = dict[str, tuple[str, list[int], int]]


def safetensors_start(tensors: Entries, notes: dict[str, str]) -> bytes:
    """What comes before the data of these tensors, in this order."""
    header: dict[str, object] = {"__metadata__": notes}
    end = 0
    for name, (dtype, shape, size) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def entries_of(name: str, spec: Spec, count: int, rows: str) -> Entries:
    return {
        f"{name}.ids": ("I64", [count], count * _ID_BYTES),
        f"{name}.{rows}": (CODES[spec.dtype], [count, spec.width], count * spec.row_bytes),
    }


def rows_at_once(spec: Spec) -> int:
    return max(1, PIECE_BYTES // (spec.row_bytes + _ID_BYTES))


def size_of(tables: Sequence[Stored]) -> int:
    """In bytes, without the header."""
    return sum(each.table.kept_count * (_ID_BYTES + each.spec.row_bytes) for each in tables)


def dump(tables: Sequence[Stored]) -> Iterator[bytes]:
    """Training may go on meanwhile, but no commit may settle."""
    counts = [each.table.kept_count for each in tables]
    entries: Entries = {}
    for stored, count in zip(tables, counts, strict=True):
        entries |= entries_of(stored.spec.name, stored.spec, count, "rows")
    specs = msgspec.json.encode([each.spec for each in tables]).decode()
    yield safetensors_start(entries, {"tables": specs})
    for stored, count in zip(tables, counts, strict=True):
        step = rows_at_once(stored.spec)
        for column in range(2):
            for start in range(0, count, step):
                yield stored.table.kept(start, min(step, count - start), bool(column))


def load(
    read: Callable[[int], bytes], file_bytes: int, shard_store: ShardStore, shard: ShardName
) -> None:
    """Into fresh rows. Raises ValueError for what is not such a file."""
    try:
        size = min(int.from_bytes(read(_LENGTH_BYTES), "little"), file_bytes)
        header: Any = msgspec.json.decode(read(size))
        specs = msgspec.json.decode(header["__metadata__"]["tables"], type=list[Spec])
        counts = [int(header[f"{spec.name}.ids"]["shape"][0]) for spec in specs]
    except (msgspec.DecodeError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its header is unreadable: {error}") from None
    sizes = [
        count * (_ID_BYTES + spec.row_bytes) for spec, count in zip(specs, counts, strict=True)
    ]
    if min(sizes, default=0) < 0 or _LENGTH_BYTES + size + sum(sizes) != file_bytes:
        raise ValueError("its header does not fit its size")
    for spec, count in zip(specs, counts, strict=True):
        table, step = shard_store.open(shard, spec).table, rows_at_once(spec)
        ids = memoryview(read(count * _ID_BYTES)).cast("q")
        for start in range(0, count, step):
            some = ids[start : start + step]
            table.write(some, read(len(some) * spec.row_bytes), PATIENCE)
