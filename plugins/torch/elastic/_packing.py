"""Takes a state apart into tensors, which are copied as they are, and pickles of all the rest."""

import contextlib
import io
import json
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cloudpickle
import msgspec
import numpy as np
import torch
from torch import Tensor

from shoal.torch.elastic._shards import FlatShard, Piece, Recipe, make_blank, take_apart

# Ranks share the copying of tensors from this size up, and are taken to hold the same values.
# Smaller ones, such as counters and batch-norm statistics, come from one rank.
BULK_BYTES = 64 << 10

# The names in a safetensors header.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_ARRAY_DTYPES = frozenset(np.dtype(code) for code in "?bhiqBefd")
_PADDING = "(padding)"
_ALIGNMENT = 8

# A tensor in a pickle: its name, its device type or "numpy", its strides, and `requires_grad`.
_Reference = tuple[str, str, tuple[int, ...], bool]


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def is_bulk(self) -> bool:
        return self.end - self.start >= BULK_BYTES


class Layout:
    """Where each tensor lies: the bulk first, with no gaps, as safetensors requires."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries
        self.bulk = {name: entry for name, entry in entries.items() if entry.is_bulk}
        self.bulk_bytes = max((entry.end for entry in self.bulk.values()), default=0)
        self.data_bytes = max((entry.end for entry in entries.values()), default=0)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        entries, end = {}, 0
        for is_bulk in (True, False):
            if gap := -end % _ALIGNMENT:
                entries[_PADDING], end = Entry(torch.uint8, (gap,), end, end + gap), end + gap
            chosen = [name for name in tensors if (tensors[name].nbytes >= BULK_BYTES) == is_bulk]
            for name in sorted(chosen, key=lambda name: (-tensors[name].itemsize, name)):
                tensor = tensors[name]
                entries[name] = Entry(tensor.dtype, tuple(tensor.shape), end, end + tensor.nbytes)
                end += tensor.nbytes
        return cls(entries)

    @classmethod
    def parse(cls, header: bytes | memoryview) -> Self:
        return cls(
            {
                name: Entry(_DTYPES[each["dtype"]], tuple(each["shape"]), *each["data_offsets"])
                for name, each in json.loads(bytes(header)).items()
            }
        )

    def header(self) -> bytes:
        text = msgspec.json.encode(
            {
                name: {"dtype": CODES[dtype], "shape": shape, "data_offsets": offsets}
                for name, (dtype, shape, *offsets) in self.entries.items()
            }
        )
        return text + b" " * (-len(text) % _ALIGNMENT)

    def bulk_digest(self) -> int:
        return zlib.crc32(repr(self.bulk).encode())

    def views(self, memory: memoryview, start: int = 0) -> dict[str, Tensor]:
        """The tensors from `start` on, in memory that begins there."""
        return {
            name: torch.frombuffer(memory[begin - start : end - start], dtype=dtype).view(shape)
            if end > begin
            else torch.empty(shape, dtype=dtype, device="cpu")
            for name, (dtype, shape, begin, end) in self.entries.items()
            if begin >= start and name != _PADDING
        }


@dataclass
class Packed:
    """The tensors are the live ones, not copies."""

    objects: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # This rank's pieces of the sharded tensors, and the meshes of those that are DTensors.
    pieces: dict[str, Piece] = field(default_factory=dict)
    meshes: dict[object, Any] = field(default_factory=dict)
    # Fills pieces from a commit, as a collective. Without it they come from `pieces`.
    fill: Callable[[list[tuple[str, Piece]]], None] | None = None

    def add(self, attribute: str, value: object) -> None:
        stream = io.BytesIO()
        with contextlib.suppress(_NotPlain, RecursionError):
            _PlainPickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
            self.objects[attribute] = stream.getvalue()
            return
        stream = io.BytesIO()
        try:
            _Pickler(stream, attribute, value, self).dump(value)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(f"cannot save the state's {attribute!r}: {error}") from error
        self.objects[attribute] = stream.getvalue()

    def value(self, attribute: str, borrow: bool) -> Any:
        """To `borrow` is to get the tensors themselves, which the caller must only copy from."""
        unpickler = _Unpickler(self.objects[attribute], self, borrow)
        value = unpickler.load()
        if unpickler.blanks:
            (self.fill or self._fill_from_own)(unpickler.blanks)
        return value

    def copy(self) -> "Packed":
        """One that does not change with the live tensors."""
        tensors = {name: each.to("cpu", copy=True) for name, each in self.tensors.items()}
        pieces = {n: Piece(at, each.to("cpu", copy=True)) for n, (at, each) in self.pieces.items()}
        return Packed(self.objects, tensors, pieces, self.meshes)

    def _fill_from_own(self, blanks: list[tuple[str, Piece]]) -> None:
        for name, (offset, tensor) in blanks:
            own = self.pieces.get(name)
            if own is None or (own.offset, own.tensor.shape) != (offset, tensor.shape):
                raise ValueError(f"this rank does not have its shard of {name}")
            tensor.copy_(own.tensor)

    def copy_into(self, memory: memoryview, layout: Layout, index: int, count: int) -> None:
        """Does share `index` of `count`. The first includes all small tensors."""
        low, high = (layout.bulk_bytes * bound // count for bound in (index, index + 1))
        for name, target in layout.views(memory).items():
            source, entry = self.tensors[name], layout.entries[name]
            if not entry.is_bulk:
                if index == 0:
                    target.copy_(source)
            elif source.is_contiguous():
                first, last = (
                    max(0, bound - entry.start) // source.itemsize for bound in (low, high)
                )
                target.view(-1)[first:last].copy_(source.view(-1)[first:last])
            elif low <= entry.start < high:
                target.copy_(source)

    def small_data(self, layout: Layout) -> bytearray:
        data = bytearray(layout.data_bytes - layout.bulk_bytes)
        for name, target in layout.views(memoryview(data), layout.bulk_bytes).items():
            target.copy_(self.tensors[name])
        return data


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """For numbers, text and their containers, which it takes ten times faster."""

    def reducer_override(self, _: object) -> Any:
        raise _NotPlain


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Snapshots hold these references, so their form is part of the format."""

    def __init__(self, stream: io.BytesIO, attribute: str, value: object, packed: Packed) -> None:
        super().__init__(stream)
        self._attribute = attribute
        self._paths = dict(_paths(value, attribute))
        self._packed, self._tensors = packed, packed.tensors
        # Tied weights are kept once.
        self._names: dict[object, str] = {}

    def persistent_id(self, obj: Any) -> _Reference | tuple[str, Recipe] | None:
        if (tensor := _as_plain_tensor(obj)) is None:
            return self._refer_to_shards(obj) if isinstance(obj, Tensor | FlatShard) else None
        place = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if place not in self._names:
            name = self._paths.get(id(obj), self._attribute)
            self._names[place] = f"{name}#{len(self._tensors)}" if name in self._tensors else name
            self._tensors[self._names[place]] = tensor
        if isinstance(obj, np.ndarray):
            return self._names[place], "numpy", (), False
        strides = torch.empty_like(tensor, device="meta").stride()
        return self._names[place], tensor.device.type, strides, obj.requires_grad

    def _refer_to_shards(self, obj: object) -> tuple[str, Recipe] | None:
        if (parts := take_apart(obj, self._packed.meshes)) is None:
            return None
        name, pieces = self._paths.get(id(obj), self._attribute), self._packed.pieces
        name = f"{name}#{len(pieces)}" if name in pieces else name
        recipe, pieces[name] = parts
        if pieces[name].tensor.dtype not in CODES:
            raise TypeError(f"shards of {pieces[name].tensor.dtype} are not supported")
        return name, recipe


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, packed: Packed, borrow: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._meshes = packed.tensors, packed.meshes
        self._borrow = borrow
        self._made: dict[_Reference, object] = {}
        self.blanks: list[tuple[str, Piece]] = []

    def persistent_load(self, reference: Any) -> object:
        if len(reference) == 2:
            tensor, piece = make_blank(reference[1], self._meshes)
            self.blanks.append((reference[0], piece))
            return tensor
        if reference not in self._made:
            self._made[reference] = self._make(*reference)
        return self._made[reference]

    def _make(
        self, name: str, device: str, strides: tuple[int, ...], requires_grad: bool
    ) -> object:
        tensor = self._tensors[name]
        if device == "numpy":
            return tensor.numpy().copy()
        if self._borrow:
            return tensor
        # A snapshot may be resumed on a machine with no GPU.
        device = "cpu" if device == "cuda" and not torch.cuda.is_available() else device
        copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        return copy.copy_(tensor).requires_grad_(requires_grad)


def _as_plain_tensor(obj: object) -> Tensor | None:
    """Anything else is left to pickle."""
    if type(obj) is Tensor:
        is_plain = obj.dtype in CODES and obj.layout is torch.strided and not obj.is_meta
        return obj.detach() if is_plain and not obj.is_nested else None
    if type(obj) is np.ndarray and obj.dtype in _ARRAY_DTYPES and obj.flags.carray:
        return torch.from_numpy(obj.view(obj.dtype.str))
    return None


def _paths(value: object, path: str, depth: int = 6) -> Iterator[tuple[int, str]]:
    """Names such as "model.fc.weight", for whoever opens a snapshot."""
    if isinstance(value, Tensor | np.ndarray | FlatShard):
        yield id(value), path
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            if isinstance(key, str | int):
                yield from _paths(item, f"{path}.{key}", depth - 1)
