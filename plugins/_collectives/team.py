"""Collectives of point-to-point messages, among any ranks.

Every member sends to every other, if only an empty message. So all see each other's description of
a request, and raise together if they differ.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal._collectives import p2p, session
from shoal._collectives.ops import Reducing
from shoal._collectives.p2p import CONCATENATE, REDUCE, Message, Operand, Round
from shoal.runtime import _core
from shoal.runtime._core import Kind

Finish = Callable[[Any], Any] | None


class Team:
    """`ranks` are in the order in which data is concatenated. Teams with other channels never mix.

    With `calls_roll`, a request first goes through the queue, where a rank in `join()` refuses it.
    """

    def __init__(self, ranks: Sequence[int], channel: str, calls_roll: bool = False) -> None:
        self.edges = b"" if calls_roll else None
        self.ranks = ranks
        self.index = ranks.index(session.rank())
        self._channel = channel
        self._everyone = dict.fromkeys(ranks, 1.0)

    def allreduce(
        self, tensor: Any, how: Reducing, name: str | None, in_place: bool, blocking: bool
    ) -> Any:
        operand = Operand(tensor)
        data, output = operand.data, operand.output(in_place)
        if len(self.ranks) <= 2 or data.nbytes <= _core.CHUNK_BYTES // len(self.ranks):
            rounds = [Round([Message(data, self._everyone)], self._everyone, REDUCE, output)]
        else:
            counts = even_shares(math.prod(data.shape), len(self.ranks))
            own = operand.flat(output)[sum(counts[: self.index]) : sum(counts[: self.index + 1])]
            rounds = [
                Round(self._deal(operand.flat(data), counts), self._everyone, REDUCE, own),
                Round([Message(own, self._everyone)], self._everyone, CONCATENATE, output),
            ]
        finish = operand.finisher(in_place)
        return self._submit(Kind.ALLREDUCE, operand, rounds, name, finish, blocking, how)

    def broadcast(
        self, tensor: Any, root: int, name: str | None, in_place: bool, blocking: bool
    ) -> Any:
        if root not in self._everyone:
            raise ValueError(
                f"root_rank is {root}, which is not among the ranks {list(self.ranks)}"
            )
        operand = Operand(tensor, reducing=False)
        message = Message(operand.data if root == session.rank() else b"", self._everyone)
        rounds = [Round([message], self._everyone, CONCATENATE, operand.output(in_place))]
        finish = operand.finisher(in_place)
        return self._submit(Kind.BROADCAST, operand, rounds, name, finish, blocking, root=root)

    def allgather(self, tensor: Any, name: str | None, blocking: bool, into: Any = None) -> Any:
        """`into` takes the result in place of new memory. The tensor may be a part of it."""
        operand = Operand(tensor, reducing=False)
        output, finish = _target(into, operand.from_rows)
        rounds = [
            Round([Message(operand.data, self._everyone)], self._everyone, CONCATENATE, output)
        ]
        return self._submit(Kind.ALLGATHER, operand, rounds, name, finish, blocking)

    def alltoall(
        self, tensor: Any, counts: Sequence[int], name: str | None, blocking: bool, into: Any = None
    ) -> Any:
        """Without `into`, the result is a tensor and the rows that came from each member."""
        operand = Operand(tensor, reducing=False)
        output, finish = _target(into, lambda got: (operand.from_rows(got), got.rows_by_source))
        rounds = [Round(self._deal(operand.data, counts), self._everyone, CONCATENATE, output)]
        return self._submit(Kind.ALLTOALL, operand, rounds, name, finish, blocking)

    def reducescatter(
        self,
        tensor: Any,
        counts: Sequence[int],
        how: Reducing,
        name: str | None,
        blocking: bool,
        into: Any = None,
    ) -> Any:
        operand = Operand(tensor)
        messages = self._deal(operand.data, counts)
        output, finish = _target(into, operand.restore, reducing=True)
        if into is None:
            output = p2p.empty_like(operand.framework, operand.data[: counts[self.index]])
        rounds = [Round(messages, self._everyone, REDUCE, output)]
        return self._submit(Kind.REDUCESCATTER, operand, rounds, name, finish, blocking, how)

    def barrier(self, blocking: bool = True) -> Any:
        rounds = [Round([Message(b"", self._everyone)], self._everyone, CONCATENATE, bytearray())]
        return p2p.submit(Kind.BARRIER, b"", rounds, f"{self._channel} barrier", blocking=blocking)

    def exchange(self, sent: Mapping[int, Any], into: Mapping[int, Any]) -> list[int]:
        """Starts sending a tensor to each of some ranks, and receiving one from each of others."""
        handles = []
        for rank, tensor in into.items():
            operand = Operand(tensor, reducing=False)
            receiving = Round([], {rank: 1.0}, CONCATENATE, operand.data)
            handles.append(self._pass(operand, receiving, operand.finisher(in_place=True)))
        for rank, tensor in sent.items():
            operand = Operand(tensor, reducing=False)
            sending = Round([Message(operand.data, {rank: 1.0})], {}, CONCATENATE, bytearray())
            handles.append(self._pass(operand, sending, None))
        return handles

    def senders(self) -> list[int]:
        """The ranks whose part of an `exchange` has arrived, and is not being received yet."""
        return session.queue.senders(f"{self._channel} pairs")

    def gather_bytes(self, data: bytes, name: str | None, alias: str) -> Any:
        rounds = [Round([Message(data, self._everyone)], self._everyone)]
        kind = Kind.ALLGATHER
        return p2p.submit(kind, data, rounds, self._channel, name, blocking=True, alias=alias)

    def _pass(self, operand: Operand, only: Round, finish: Finish) -> int:
        flat, channel = operand.flat(operand.data), f"{self._channel} pairs"
        return int(p2p.submit(Kind.SEND, flat, [only], channel, finish=finish, alias=operand.alias))

    def _deal(self, data: Any, counts: Sequence[int]) -> list[Message]:
        return [Message(data, self._everyone, b"", counts)]

    def _submit(
        self,
        kind: Kind,
        operand: Operand,
        rounds: list[Round],
        name: str | None,
        finish: Finish,
        blocking: bool,
        how: Reducing = Reducing(),  # noqa: B008
        root: int = 0,
    ) -> Any:
        return p2p.submit(
            kind, operand, rounds, self._channel, name, finish, blocking, self.edges, how, root
        )


def team_of(ranks: Sequence[int]) -> Team:
    return _team(tuple(ranks), session.rank(), session.size())


@functools.lru_cache(256)
def _team(ranks: tuple[int, ...], own_rank: int, size: int) -> Team:
    return Team(ranks, f"ranks {ranks}", calls_roll=len(ranks) == size)


def even_shares(count: int, parts: int) -> list[int]:
    """The first ones get what is left over."""
    return [count // parts + (part < count % parts) for part in range(parts)]


def _target(into: Any, otherwise: Finish, reducing: bool = False) -> tuple[Any, Finish]:
    if into is None:
        return None, otherwise
    target = Operand(into, reducing)
    return target.data, target.finisher(in_place=True)
