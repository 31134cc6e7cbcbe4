"""Sums between *islands*: groups of ranks that only slow links join.

Each island's first rank sends its vector, encoded. The sum is formed in float32, and every rank
gets the same bits. Two islands just swap their vectors. With more, each sums one slice and encodes
it again, so that what an island sends does not grow with their number.
"""

import itertools
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal._collectives import p2p, session
from shoal._collectives.background import Job
from shoal._collectives.codecs import BLOCK, Bytes, Codec, Floats
from shoal._collectives.ops import Reducing, Sum
from shoal._collectives.p2p import CONCATENATE, REDUCE, Message, Round
from shoal._collectives.team import even_shares
from shoal.runtime._core import Kind

_WEIGHT = struct.Struct("<d")
# An allreduce goes in pieces of so many values, so that encoding and the network overlap.
_PIECE = 1 << 19


class Mean(NamedTuple):
    """Still encoded, as terms with their weights."""

    codec: Codec
    terms: list[tuple[float, Bytes]]

    def decode(self, into: Floats, factor: float = 1.0) -> Floats:
        if not self.terms:
            into[:] = 0
        for number, (weight, encoded) in enumerate(self.terms):
            self.codec.decode(encoded, into, weight * factor, adds=number > 0)
        return into


class Islands:
    """Good for one generation, and so are its residuals.

    Each residual is only what one rank has yet to send, which is under half a step of the codec.
    So dropping them all at a resize loses that much, once.
    """

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self.groups = groups
        self.own = next(group for group in groups if session.rank() in group)
        self.is_first = self.own[0] == session.rank()
        self._firsts = [group[0] for group in groups]
        self._everyone = _unweighted([rank for group in groups for rank in group])
        self._queue = session.queue
        self._residuals: dict[Hashable, Floats] = {}

    def mean(self, codec: Codec, own: Bytes, count: int, weight: float, name: str) -> Job[Mean]:
        """Of each island's `count` values, by its weight. Only its first rank's arguments count."""
        if len(self.groups) > 2:
            return (yield from self._mean_by_slices(codec, own, count, weight, name))
        messages = [Message(_framed(weight, own), self._everyone)] if self.is_first else []
        received = self._room_for_each(codec, count)
        yield self.pass_on(name, messages, self._firsts, received)
        return _weighted(codec, received)

    def allreduce_(self, codec: Codec, values: Floats, factor: float, name: str) -> list[Job[None]]:
        """Makes them the sum over all ranks times `factor`, with error feedback for each name."""
        return [
            self._allreduce_piece(codec, values[at : at + _PIECE], factor, f"{name} from {at}")
            for at in range(0, len(values), _PIECE)
        ]

    def pass_on(
        self, name: str, messages: Sequence[Message], sources: Sequence[int], into: Any
    ) -> int:
        """What the sources send is concatenated, in new memory if `into` is None."""
        only = Round(messages, _unweighted(sources), CONCATENATE, into)
        return int(p2p.submit(Kind.ALLGATHER, b"", [only], "islands", name, queue=self._queue))

    def _allreduce_piece(self, codec: Codec, values: Floats, factor: float, name: str) -> Job[None]:
        if len(self.own) > 1:
            sent = [Message(values, {self.own[0]: 1.0})]
            only = (
                Round(sent, _unweighted(self.own), REDUCE, values)
                if self.is_first
                else Round(sent, {}, CONCATENATE, bytearray())
            )
            how, queue = Reducing(Sum), self._queue
            yield p2p.submit(Kind.ALLREDUCE, values, [only], "island", name, how=how, queue=queue)
        own = np.empty(0, np.uint8)
        if self.is_first:
            own = codec.encode(values, self._residual(name, len(values)))
        mean = yield from self.mean(codec, own, len(values), 1.0, name)
        mean.decode(values, factor * len(self.groups))

    def _mean_by_slices(
        self, codec: Codec, own: Bytes, count: int, weight: float, name: str
    ) -> Job[Mean]:
        messages = []
        if self.is_first:
            blocks = itertools.accumulate(even_shares(-(-count // BLOCK), len(self.groups)))
            slices = list(itertools.pairwise([0, *(min(BLOCK * end, count) for end in blocks)]))
            parts = [
                Message(_framed(weight, own[codec.size(start) : codec.size(end)]), {rank: 1.0})
                for rank, (start, end) in zip(self._firsts, slices, strict=True)
            ]
            start, end = slices[self._firsts.index(self.own[0])]
            received = self._room_for_each(codec, end - start)
            yield self.pass_on(f"{name}, in slices", parts, self._firsts, received)
            summed = _weighted(codec, received).decode(np.empty(end - start, np.float32))
            residual = self._residual((name, "slice"), end - start) if codec.bits < 32 else None
            messages = [Message(codec.encode(summed, residual), self._everyone)]
        whole = np.empty(codec.size(count), np.uint8)
        yield self.pass_on(name, messages, self._firsts, whole)
        return Mean(codec, [(1.0, whole)])

    def _room_for_each(self, codec: Codec, count: int) -> Bytes:
        return np.empty((len(self.groups), _WEIGHT.size + codec.size(count)), np.uint8)

    def _residual(self, key: Hashable, count: int) -> Floats:
        if key not in self._residuals or len(self._residuals[key]) != count:
            self._residuals[key] = np.zeros(count, np.float32)
        return self._residuals[key]


def _unweighted(ranks: Sequence[int]) -> dict[int, float]:
    return dict.fromkeys(ranks, 1.0)


def _framed(weight: float, encoded: Bytes) -> Bytes:
    return np.concatenate([np.frombuffer(_WEIGHT.pack(weight), np.uint8), encoded])


def _weighted(codec: Codec, received: Bytes) -> Mean:
    weights = [_WEIGHT.unpack_from(row.data)[0] for row in received]
    rows = zip(weights, received[:, _WEIGHT.size :], strict=True)
    return Mean(codec, [(weight / sum(weights), row) for weight, row in rows if weight])
