"""One epoch of a stream, in an order that does not depend on who reads it.

The shuffled shards are dealt into a fixed number of *lanes*. Each lane is read in *blocks* of a
fixed number of samples, and each block is shuffled. The epoch takes one sample from each lane in
turn, and passes over those that have ended. A batch lists its samples lane by lane, so a rank's
share lies in few lanes, and it reads no others.

Nobody knows a lane's length beforehand. So before a batch reaches into a new block, one rank reads
that, and tells the others how long it is and where the next begins.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._data.sources import START, Cursor, Reader, Source
from shoal.runtime.base.errors import MismatchError

# A reader that has fallen further behind than this many blocks starts again from a cursor.
_LONGEST_GAP = 8


class Progress(NamedTuple):
    position: int
    # For each lane, the start of the block with its next sample, and its length once that is known.
    cursors: tuple[Cursor, ...] = ()
    lengths: tuple[int | None, ...] = ()


class _Block(NamedTuple):
    samples: list[Any]
    end: Cursor


def interleave(position: int, lengths: Sequence[int | None]) -> list[int]:
    """How many of the epoch's first `position` samples come from each lane."""
    left, going, shortest = position, len(lengths), math.inf
    ends = sorted(each for each in lengths if each is not None)
    for length in ends:
        if length * going > left:
            shortest = length
            break
        left, going = left - length, going - 1
    level, extra = divmod(left, going) if going else (0, 0)
    turns = itertools.count()
    return [
        level + (next(turns) < extra) if length is None or length >= shortest else length
        for length in lengths
    ]


class _Lane:
    """What this rank has read of one. A thread reads `ahead` blocks more than were asked for."""

    def __init__(self, read: Callable[[int], _Block], first: int, ahead: int) -> None:
        self._read, self._ahead = read, ahead
        self._thread = ThreadPoolExecutor(1, "shoal-stream")
        self._blocks: deque[Future[_Block]] = deque()
        self.first = first

    def block(self, number: int, first_needed: int) -> _Block:
        while (following := self.first + len(self._blocks)) <= number + self._ahead:
            self._blocks.append(self._thread.submit(self._read, following))
        while self.first < first_needed:
            # A failure must not be passed over, since the reader has then lost its place.
            self._blocks.popleft().result()
            self.first += 1
        return self._blocks[number - self.first].result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


class Epoch:
    """All ranks call `advance` together."""

    def __init__(
        self,
        source: Source,
        lanes: int,
        block_size: int,
        batch_size: int,
        key: list[int] | None,
        progress: Progress,
    ) -> None:
        """`key` seeds the shuffling, if there is to be any."""
        self._source, self._key = source, key
        self._block_size, self._batch_size = block_size, batch_size
        shards = np.random.RandomState(key).permutation(source.count) if key else None
        order = range(source.count) if shards is None else shards.tolist()
        self._shards = [order[lane::lanes] for lane in range(lanes)]
        if not progress.position:
            progress = Progress(0, (START,) * lanes, (None,) * lanes)
        self.progress, self._lengths = progress, list(progress.lengths)
        # Each lane's samples before the latest batch, and after it.
        self._before = self._after = interleave(progress.position, self._lengths)
        # For each lane, where the blocks begin, from that of `_before` to the first unknown one.
        self._cursors = [[cursor] for cursor in progress.cursors]
        self._firsts = [taken // block_size for taken in self._before]
        self._open: dict[int, _Lane] = {}
        self._edges: list[int] = []

    def advance(self, bounds: Callable[[int], Sequence[int]]) -> int:
        """Goes on to the next batch, and returns its size. `bounds` divides one among the ranks."""
        self._before, size = self._after, self._block_size
        self._forget_finished_blocks()
        while True:
            self._after = interleave(self.progress.position + self._batch_size, self._lengths)
            counts = (b - a for a, b in zip(self._before, self._after, strict=True))
            self._edges = list(itertools.accumulate(counts, initial=0))
            unknown = [
                lane
                for lane, taken in enumerate(self._after)
                if self._lengths[lane] is None
                and taken > max(self._before[lane], self._known_blocks(lane) * size)
            ]
            if not unknown:
                break
            self._explore(unknown, bounds(self._edges[-1]))
        cursors = tuple(
            each[taken // size - first]
            for each, taken, first in zip(self._cursors, self._after, self._firsts, strict=True)
        )
        count = self._edges[-1]
        self.progress = Progress(self.progress.position + count, cursors, tuple(self._lengths))
        return count

    def samples(self, offsets: range) -> list[Any]:
        """Of the latest batch."""
        samples: list[Any] = []
        while len(samples) < len(offsets):
            offset = offsets.start + len(samples)
            lane = bisect.bisect_right(self._edges, offset) - 1
            number, start = divmod(
                self._before[lane] + offset - self._edges[lane], self._block_size
            )
            wanted = min(offsets.stop, self._edges[lane + 1]) - offset
            block, length = self._block(lane, number).samples, self._lengths[lane]
            expected = self._block_size if length is None else length - number * self._block_size
            if len(block) != min(expected, self._block_size):
                raise MismatchError(
                    "two readings of the stream's shards differ. A shard must give the same "
                    "samples on every rank and at every reading"
                )
            samples += block[start : start + wanted]
        return samples

    def close(self) -> None:
        for lane in self._open.values():
            lane.close()

    def _known_blocks(self, lane: int) -> int:
        return self._firsts[lane] + len(self._cursors[lane]) - 1

    def _forget_finished_blocks(self) -> None:
        for lane, taken in enumerate(self._before):
            if finished := taken // self._block_size - self._firsts[lane]:
                del self._cursors[lane][:finished]
                self._firsts[lane] += finished
                if (
                    lane in self._open
                    and self._open[lane].first + _LONGEST_GAP < self._firsts[lane]
                ):
                    self._open.pop(lane).close()

    def _explore(self, lanes: list[int], bounds: Sequence[int]) -> None:
        """Each lane is read by the rank that gets the middle of its samples."""
        found: list[tuple[int, int, Cursor]] = []
        rank, size = session.rank(), self._block_size
        for lane in lanes:
            if bounds[rank] <= (self._edges[lane] + self._edges[lane + 1]) // 2 < bounds[rank + 1]:
                for number in range(self._known_blocks(lane), -(-self._after[lane] // size)):
                    samples, end = self._block(lane, number)
                    found.append((lane, len(samples), end))
                    if len(samples) < size:
                        break
        for lane, count, end in itertools.chain(*allgather_object(found, "stream blocks")):
            if count < size:
                self._lengths[lane] = self._known_blocks(lane) * size + count
            else:
                self._cursors[lane].append(end)

    def _block(self, lane: int, number: int) -> _Block:
        first = self._firsts[lane]
        if lane not in self._open:
            reader = Reader(self._source, self._shards[lane], self._cursors[lane][0])
            size, key = self._block_size, self._key

            def read(number: int) -> _Block:
                samples, end = reader.read(size)
                if key:
                    order = np.random.RandomState([*key, lane, number]).permutation(len(samples))
                    samples = [samples[index] for index in order.tolist()]
                return _Block(samples, end)

            ahead = math.ceil(self._batch_size / (len(self._shards) * size))
            self._open[lane] = _Lane(read, first, ahead)
        return self._open[lane].block(number, first)
