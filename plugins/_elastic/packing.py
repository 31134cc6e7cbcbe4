"""Takes a state apart into arrays, which are copied as they are, and pickles of all the rest."""

import contextlib
import io
import pickle
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import msgspec

from shoal._elastic.arrays import Arrays, Piece, current
from shoal._elastic.layout import Layout


@dataclass
class Packed:
    """The arrays are the live ones, not copies."""

    objects: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    # This rank's pieces of the sharded arrays, and the meshes of ranks that some are made for.
    pieces: dict[str, Piece] = field(default_factory=dict)
    meshes: dict[object, Any] = field(default_factory=dict)
    # Fills pieces from a commit, as a collective. Without it they come from `pieces`.
    fill: Callable[[list[tuple[str, Piece]]], None] | None = None
    # The arrays that a value may take over, since nothing else will use them.
    spare: Collection[str] = ()
    arrays: Arrays = field(default_factory=current)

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
        """To `borrow` is to get the arrays themselves, which the caller must only copy from."""
        unpickler = _Unpickler(self.objects[attribute], self, borrow)
        value = unpickler.load()
        if unpickler.blanks:
            (self.fill or self._fill_from_own)(unpickler.blanks)
        return value

    def layout(self) -> Layout:
        return Layout.of(self.tensors, self.arrays)

    def only(self, attributes: Collection[str]) -> "Packed":
        objects = {name: each for name, each in self.objects.items() if name in attributes}
        tensors = {name: each for name, each in self.tensors.items() if owner(name) in objects}
        return replace(self, objects=objects, tensors=tensors)

    def updated(self, other: "Packed") -> "Packed":
        """With the other's attributes in place of its own."""
        kept = self.only(self.objects.keys() - other.objects.keys())
        return replace(
            self, objects=self.objects | other.objects, tensors=kept.tensors | other.tensors
        )

    def to_bytes(self) -> bytes:
        layout = self.layout()
        self.copy_into(data := memoryview(bytearray(layout.data_bytes)), layout, 0, 1)
        return msgspec.msgpack.encode((self.objects, layout.header(), data))

    @classmethod
    def from_bytes(cls, encoded: bytes) -> "Packed":
        kinds = tuple[dict[str, bytes], bytes, bytearray]
        objects, header, data = msgspec.msgpack.decode(encoded, type=kinds)
        return cls(objects, Layout.parse(header).views(memoryview(data), current()))

    def copy(self, to_host: bool = True) -> "Packed":
        """One that does not change with the live arrays."""
        clone = self.arrays.clone
        tensors = {name: clone(each, to_host) for name, each in self.tensors.items()}
        pieces = {name: Piece(at, clone(each, to_host)) for name, (at, each) in self.pieces.items()}
        return replace(self, objects=dict(self.objects), tensors=tensors, pieces=pieces)

    def copy_into(
        self, memory: memoryview, layout: Layout, index: int, count: int, late: Collection[str] = ()
    ) -> Callable[[], None]:
        """Does share `index` of `count`. The first includes all small arrays.

        Copies of the `late` arrays, which lie on a GPU, are only begun. The result waits for them.
        """
        begun = []
        for name, target, source in self._share(memory, layout, index, count):
            if name not in late:
                self.arrays.copy(target, source)
            elif source.nbytes:
                begun.append((target, source))
        return self.arrays.start_copies(begun, memory) if begun else lambda: None

    def _share(
        self, memory: memoryview, layout: Layout, index: int, count: int
    ) -> Iterator[tuple[str, Any, Any]]:
        arrays = self.arrays
        low, high = (layout.bulk_bytes * bound // count for bound in (index, index + 1))
        for name, target in layout.views(memory, arrays).items():
            source, entry = self.tensors[name], layout.entries[name]
            if not entry.is_bulk:
                if index == 0:
                    yield name, target, source
            elif (flat := arrays.flat(source)) is not None:
                share = slice(*(max(0, at - entry.start) // source.itemsize for at in (low, high)))
                yield name, arrays.flat(target)[share], flat[share]
            elif low <= entry.start < high:
                yield name, target, source

    def small_data(self, layout: Layout) -> bytearray:
        data = bytearray(layout.data_bytes - layout.bulk_bytes)
        for name, target in layout.views(memoryview(data), self.arrays, layout.bulk_bytes).items():
            self.arrays.copy(target, self.tensors[name])
        return data

    def _fill_from_own(self, blanks: list[tuple[str, Piece]]) -> None:
        for name, (offset, array) in blanks:
            own = self.pieces.get(name)
            if own is None or (own.offset, own.array.shape) != (offset, array.shape):
                raise ValueError(f"this rank does not have its shard of {name}")
            self.arrays.copy(array, own.array)


def owner(array_name: str) -> str:
    """The attribute that has the array."""
    return re.split("[.#]", array_name, maxsplit=1)[0]


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """For numbers, text and their containers, which it takes ten times faster."""

    def reducer_override(self, _: object) -> Any:
        raise _NotPlain


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """An array becomes its name, and its origin or recipe. That is part of snapshots' format."""

    def __init__(self, stream: io.BytesIO, attribute: str, value: object, packed: Packed) -> None:
        super().__init__(stream)
        self._attribute, self._packed, self._arrays = attribute, packed, packed.arrays
        self._paths = dict(_paths(value, attribute, self._arrays.types))
        # Tied weights are kept once.
        self._names: dict[object, str] = {}

    def persistent_id(self, obj: object) -> tuple[object, ...] | None:
        arrays, packed = self._arrays, self._packed
        if not isinstance(obj, arrays.types):
            return None
        if (array := arrays.plain(obj)) is not None:
            if (identity := arrays.identity(array)) not in self._names:
                self._names[identity] = self._add(obj, array, packed.tensors)
            return self._names[identity], *arrays.origin(obj)
        if sharded := arrays.take_apart(obj, packed.meshes):
            arrays.code(sharded[1].array)  # So that a dtype with none is refused by name.
            return self._add(obj, sharded[1], packed.pieces), sharded[0]
        return None

    def _add(self, obj: object, part: object, parts: dict[str, Any]) -> str:
        name = self._paths.get(id(obj), self._attribute)
        name = f"{name}#{len(parts)}" if name in parts else name
        parts[name] = part
        return name


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, packed: Packed, borrow: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._packed, self._borrow = packed, borrow
        self._made: dict[object, object] = {}
        self.blanks: list[tuple[str, Piece]] = []

    def persistent_load(self, reference: Any) -> object:
        name, packed = reference[0], self._packed
        if len(reference) == 2:
            value, piece = packed.arrays.make_blank(reference[1], packed.meshes)
            self.blanks.append((name, piece))
            return value
        if reference not in self._made:
            array, is_spare = packed.tensors[name], name in packed.spare
            self._made[reference] = packed.arrays.rebuild(
                array, reference[1:], self._borrow, is_spare
            )
        return self._made[reference]


def _paths(
    value: object, path: str, types: tuple[type, ...], depth: int = 6
) -> Iterator[tuple[int, str]]:
    """Names such as "model.fc.weight", for whoever opens a snapshot."""
    if isinstance(value, types):
        yield id(value), path
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            if isinstance(key, str | int):
                yield from _paths(item, f"{path}.{key}", types, depth - 1)
