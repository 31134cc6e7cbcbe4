"""Opens a stream's shards, and reads them from any cursor on, by the quickest way that each has."""

import copy
import itertools
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

# How many of a lane's shards are finished, how many samples of the next, and that one's own state,
# pickled, if it has any. Snapshots hold these.
Cursor = tuple[int, int, bytes | None]
START: Cursor = (0, 0, None)

# Parts of a Hugging Face dataset that would give other samples if they were run shard by shard.
_ACROSS_SHARDS = ("Skip", "Take", "MultiSources")


class Source:
    def __init__(self, shards: Iterable[Any], read: Callable[[Any], Iterable[Any]] | None) -> None:
        self._read = read
        self._divided: Any = None
        if isinstance(shards, str | bytes | os.PathLike):
            raise TypeError(f"shards must be a list or an iterable dataset; give [{shards!r}]")
        if read or isinstance(shards, Sequence):
            self._shards = list(shards)
        else:
            self._shards = [shards]
            if _is_hugging_face(shards) and not any(
                word in part for part in _parts(shards) for word in _ACROSS_SHARDS
            ):
                self._divided = shards
        self.count: int = len(self._shards) if self._divided is None else self._divided.num_shards
        if not self.count:
            raise ValueError("the stream has no shards")
        for each in () if read else self._shards:
            _check(each)
            if isinstance(each, Iterator):
                raise TypeError(
                    "a stream must be able to read a shard again, and an iterator can be read only "
                    "once. Give the function that makes it as `read`"
                )
        names = [each for each in self._shards if isinstance(each, str | os.PathLike)]
        # The folder may differ between nodes and runs.
        self.checksum = zlib.crc32(b"/".join(os.path.basename(os.fsencode(n)) for n in names))

    def open(self, number: int) -> Any:
        """An object that no other reader has."""
        if self._divided is not None:
            return self._divided.shard(self.count, number)
        shard = self._shards[number]
        if self._read:
            _check(shard := self._read(shard))
            return shard
        if _is_hugging_face(shard):
            return shard.shard(1, 0)
        return copy.deepcopy(shard) if _is_stateful(shard) else shard


class Reader:
    """Reads some shards, one after another."""

    def __init__(self, source: Source, numbers: Sequence[int], cursor: Cursor) -> None:
        self._source, self._numbers = source, numbers
        self._index, self._offset, self._state = cursor
        self._samples: Iterator[Any] | None = None
        self._stateful: Any = None

    def read(self, count: int) -> tuple[list[Any], Cursor]:
        """Fewer only at the end."""
        samples: list[Any] = []
        while self._index < len(self._numbers):
            if self._samples is None:
                self._samples = self._open()
            before = len(samples)
            samples += itertools.islice(self._samples, count - before)
            self._offset += len(samples) - before
            if len(samples) == count:
                if self._stateful is not None:
                    self._state = pickle.dumps(self._stateful.state_dict())
                break
            self._index, self._offset, self._state, self._samples = self._index + 1, 0, None, None
        return samples, (self._index, self._offset, self._state)

    def _open(self) -> Iterator[Any]:
        shard, self._stateful = self._source.open(self._numbers[self._index]), None
        if _is_stateful(shard):
            return iter(self._resume(shard))
        if _has_indices(shard):
            return map(shard.__getitem__, range(self._offset, len(shard)))
        samples = iter(shard)
        if _is_stateful(samples):
            return iter(self._resume(samples))
        return itertools.islice(samples, self._offset, None)

    def _resume(self, stateful: Any) -> Iterable[Any]:
        self._stateful = stateful
        if self._state is not None:
            stateful.load_state_dict(pickle.loads(self._state))
        elif self._offset:
            return itertools.islice(stateful, self._offset, None)
        samples: Iterable[Any] = stateful
        return samples


def _check(shard: object) -> None:
    is_readable = isinstance(shard, Iterable) or _has_indices(shard)
    if isinstance(shard, str | bytes | Mapping) or not is_readable:
        raise TypeError(
            f"a shard must be an iterable of samples, not a {type(shard).__name__}. For a list of "
            "files, give the function that opens one as `read`"
        )
    if _is_hugging_face(shard):
        if getattr(shard, "_distributed", None):
            raise ValueError("leave out split_dataset_by_node: the stream divides the dataset")
        if any("BufferShuffled" in part for part in _parts(shard)):
            raise ValueError(
                "leave out the dataset's shuffle(), whose state lacks the samples in its buffer: "
                "the stream shuffles by itself"
            )


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _has_indices(value: object) -> bool:
    has_both = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    # Each of torch's datasets inherits a `__getitem__`, which these do not implement.
    iterable = getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())
    return has_both and not isinstance(value, iterable)


def _is_hugging_face(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _parts(dataset: Any) -> Iterator[str]:
    """The names of the classes that a Hugging Face dataset is built from."""
    waiting = [dataset._ex_iterable]
    while waiting:
        part = waiting.pop()
        yield type(part).__name__
        waiting += getattr(part, "ex_iterables", [])
        waiting += [part.ex_iterable] if hasattr(part, "ex_iterable") else []
