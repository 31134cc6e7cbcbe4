"""Where each array lies in a commit's buffer, which is a safetensors file's data."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import msgspec

from shoal._elastic.arrays import Arrays

# Ranks share the copying of arrays from this size up, and are taken to hold the same values.
# Smaller ones, such as counters and batch-norm statistics, come from one rank.
BULK_BYTES = 64 << 10
_PADDING = "(padding)"
_ALIGNMENT = 8


class Entry(NamedTuple):
    code: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def is_bulk(self) -> bool:
        return self.end - self.start >= BULK_BYTES


class Layout:
    """The bulk comes first, with no gaps, as safetensors requires."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries
        self.bulk = {name: entry for name, entry in entries.items() if entry.is_bulk}
        self.bulk_bytes = max((entry.end for entry in self.bulk.values()), default=0)
        self.data_bytes = max((entry.end for entry in entries.values()), default=0)

    @classmethod
    def of(cls, named: Mapping[str, Any], arrays: Arrays) -> Self:
        entries, end = {}, 0
        for is_bulk in (True, False):
            if gap := -end % _ALIGNMENT:
                entries[_PADDING], end = Entry("U8", (gap,), end, end + gap), end + gap
            chosen = [name for name in named if (named[name].nbytes >= BULK_BYTES) == is_bulk]
            for name in sorted(chosen, key=lambda name: (-named[name].itemsize, name)):
                array = named[name]
                start, end = end, end + array.nbytes
                entries[name] = Entry(arrays.code(array), tuple(array.shape), start, end)
        return cls(entries)

    @classmethod
    def parse(cls, header: bytes | memoryview) -> Self:
        return cls(
            {
                name: Entry(each["dtype"], tuple(each["shape"]), *each["data_offsets"])
                for name, each in json.loads(bytes(header)).items()
            }
        )

    def header(self) -> bytes:
        text = msgspec.json.encode(
            {
                name: {"dtype": code, "shape": shape, "data_offsets": offsets}
                for name, (code, shape, *offsets) in self.entries.items()
            }
        )
        return text + b" " * (-len(text) % _ALIGNMENT)

    def bulk_digest(self) -> int:
        return zlib.crc32(repr(self.bulk).encode())

    def views(self, memory: memoryview, arrays: Arrays, start: int = 0) -> dict[str, Any]:
        """The arrays from `start` on, in memory that begins there."""
        return {
            name: arrays.view(memory[begin - start : end - start], code, shape)
            for name, (code, shape, begin, end) in self.entries.items()
            if begin >= start and name != _PADDING
        }
