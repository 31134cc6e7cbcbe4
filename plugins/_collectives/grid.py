"""Scatters and gathers equal shards of a flat tensor so that each crosses the network only once."""

from typing import Any

from shoal._collectives import p2p, session
from shoal._collectives.ops import Average, Reducing
from shoal._collectives.p2p import CONCATENATE, REDUCE, Message, Operand, Round
from shoal.runtime._core import Kind


class Grid:
    """A row is a node, and a column the ranks with one place in each. Each column has a block
    of the tensor, of which each of its ranks has a shard. Unequal nodes count as one row.
    """

    def __init__(self) -> None:
        # A worker that has not joined yet takes the job for one node, and is set right when it has.
        rows = session.nodes().nodes if session.has_joined() else ()
        if len(set(map(len, rows))) != 1:
            rows = (tuple(range(session.size())),)
        self._row = next(row for row in rows if session.rank() in row)
        place = self._row.index(session.rank())
        self._column = [row[place] for row in rows]
        self._rows = rows
        self.size = session.size()
        self.index = place * len(rows) + self._column.index(session.rank())

    def order(self) -> list[int]:
        """The rank that has each shard."""
        return [rank for column in zip(*self._rows, strict=True) for rank in column]

    def share(self, count: int) -> range:
        """This rank's part of so many elements, once they are padded."""
        width = -(-count // self.size)
        return range(self.index * width, (self.index + 1) * width)

    def reducescatter_(self, flat: Any, op: int, name: str) -> int:
        """Within nodes, and then between them. The result is this rank's shard of `flat`."""
        operand = Operand(flat)
        rounds = []
        for ranks, parts, own in self._stages(operand.data):
            everyone = dict.fromkeys(ranks, 1.0)
            rounds.append(
                Round([Message(parts, everyone, shares=[1] * len(ranks))], everyone, REDUCE, own)
            )
        return _submit(Kind.REDUCESCATTER, operand, rounds, op, name)

    def allgather_(self, flat: Any, name: str) -> int:
        """Between nodes, and then within them."""
        operand = Operand(flat)
        rounds = []
        for ranks, parts, own in reversed(self._stages(operand.data)):
            everyone = dict.fromkeys(ranks, 1.0)
            rounds.append(Round([Message(own, everyone)], everyone, CONCATENATE, parts))
        return _submit(Kind.ALLGATHER, operand, rounds, Average, name)

    def _stages(self, whole: Any) -> list[tuple[Any, Any, Any]]:
        stages = []
        for ranks in [each for each in (self._row, self._column) if len(each) > 1] or [self._row]:
            parts = whole.reshape(len(ranks), len(whole) // len(ranks))
            whole = parts[ranks.index(session.rank())]
            stages.append((ranks, parts, whole))
        return stages


def _submit(kind: Kind, operand: Operand, rounds: list[Round], op: int, name: str) -> int:
    finish = operand.finisher(in_place=True)
    return int(p2p.submit(kind, operand, rounds, "shards", name, finish, how=Reducing(op)))
