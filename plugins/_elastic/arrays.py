"""What commits need to know about arrays. A framework overrides this, which is NumPy's."""

import functools
import importlib
import random
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal._collectives.framework import BFLOAT16
from shoal.runtime.base.errors import StateError

# The module with each framework's `arrays`. A state can hold one's arrays only once it is imported.
_PLUGINS = {"torch": "shoal.torch.elastic._arrays"}
# By their names in a safetensors header.
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "U8": np.dtype("u1"),
    **{f"I{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_DIGEST_COLUMNS = 1024

# Snapshots hold these two, so their form is part of the format.
# Where an array was: its device type or "numpy", its strides, and `requires_grad`.
Origin = tuple[str, tuple[int, ...], bool]
# How any rank can make its own box of a sharded array.
Recipe = tuple[Any, ...]


class Piece(NamedTuple):
    """A rank's box of a sharded array. `offset` is that of its first element in the whole."""

    offset: tuple[int, ...]
    array: Any


class Generator(NamedTuple):
    """A process's global random generator. Its states must pickle without the framework."""

    itself: object
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


class Arrays:
    """Its arrays have `shape`, `itemsize` and `nbytes`, and can be sliced."""

    # Those that are named by their place in a dict.
    types: tuple[type, ...] = (np.ndarray,)

    def plain(self, value: Any) -> Any:
        """An array on the value's memory if commits copy that as it is, or None to pickle it."""
        is_plain = type(value) is np.ndarray and value.dtype in _CODES and value.flags.carray
        # Of the dtype's names in C, torch knows only one.
        return value.view(_DTYPES[_CODES[value.dtype]]) if is_plain else None

    def code(self, array: Any) -> str:
        return _CODES[array.dtype]

    def identity(self, array: Any) -> object:
        """The same for tied weights."""
        return array.ctypes.data, array.dtype, array.shape

    def version(self, array: Any) -> object:
        """Differs after any write, and may without one."""
        return object()

    def digest(self, array: Any) -> int:
        """Any one flipped bit changes it, as nearly any change does. It runs at memory's speed."""
        data = self._bytes(array)
        whole = len(data) - len(data) % (8 * _DIGEST_COLUMNS)
        parts = [data[whole:]]
        if whole:
            table = self._words(data[:whole]).reshape(-1, _DIGEST_COLUMNS)
            parts += [table.sum(0), table.sum(1)]
        return zlib.crc32(b"".join(np.asarray(self.clone(each, True)).tobytes() for each in parts))

    def view(self, memory: memoryview, code: str, shape: tuple[int, ...]) -> Any:
        if code not in _DTYPES:
            raise StateError(f"the saved state has {code} tensors; import their framework first")
        return np.frombuffer(memory, _DTYPES[code]).reshape(shape)

    def flat(self, array: Any) -> Any:
        """None unless it is contiguous."""
        return array.reshape(-1) if array.flags.c_contiguous else None

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def is_on_gpu(self, array: Any) -> bool:
        return False

    def storage(self, array: Any) -> int:
        """The address by which a GPU's ledger knows it."""
        return 0

    def blank(self, code: str, shape: tuple[int, ...], size: int, is_on_gpu: bool) -> Any:
        """NumPy asks for huge pages, which are several times quicker to fill."""
        return self.view(np.empty(size, np.uint8).data, code, shape)

    def start_copies(
        self, pairs: Sequence[tuple[Any, Any]], memory: memoryview
    ) -> Callable[[], None]:
        """To targets in `memory`, from sources on a GPU. The result waits until they are done."""
        raise NotImplementedError

    def clone(self, array: Any, to_host: bool) -> Any:
        return array.copy()

    def origin(self, value: Any) -> Origin:
        return "numpy", (), False

    def rebuild(self, array: Any, origin: Origin, borrow: bool, is_spare: bool) -> Any:
        """The value that it was. No copy is needed to `borrow` it, or if it `is_spare`."""
        if origin[0] != "numpy":
            raise StateError("the saved state has tensors; import their framework first")
        return array if is_spare else array.copy()

    def take_apart(self, value: Any, meshes: dict[object, Any]) -> tuple[Recipe, Piece] | None:
        """None unless it is sharded. Notes the mesh of ranks that it was made for, if any."""
        return None

    def make_blank(self, recipe: Recipe, meshes: dict[object, Any]) -> tuple[Any, Piece]:
        """This rank's value at the job's present size, and the piece that must be filled."""
        raise StateError("the saved state has shards; import their framework first")

    def may_have_meshes(self) -> bool:
        return False

    def find_meshes(self, pack: Callable[[], Any]) -> Callable[[Any], str] | None:
        """For what lies on meshes, the function that lays it out anew, or says why it cannot.

        That takes the state's values as `pack` gives them.
        """
        return None

    def generators(self) -> dict[str, Generator]:
        legacy = np.random.mtrand._rand
        return {
            "python": Generator(random._inst, random.getstate, random.setstate, random.seed),
            "numpy": Generator(legacy, legacy.get_state, legacy.set_state, legacy.seed),
        }

    def _bytes(self, array: Any) -> Any:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def _words(self, data: Any) -> Any:
        return data.view(np.int64)


def current() -> Arrays:
    return _of(next((name for each, name in _PLUGINS.items() if each in sys.modules), None))


@functools.cache
def _of(plugin: str | None) -> Arrays:
    return importlib.import_module(plugin).arrays if plugin else Arrays()
