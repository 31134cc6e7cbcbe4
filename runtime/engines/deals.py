"""Large alltoalls and reducescatters over sends and receives. See cpp/request/deal.h."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shoal.runtime import _core
from shoal.runtime.engines.reductions import DEAL_TAG, piece_bytes

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine

# A round takes one piece to each peer.
_ROUNDS_IN_FLIGHT = 4
# In a member's terms, these come before the bytes that it has for each, and then the rows.
_SIGNATURE, _ROOM, _BYTES = range(3)
_ANY_ROOM = -1


class Deals:
    """Every member runs the same ones in the same order."""

    def __init__(self, engine: "GlooEngine", loans: _core.Loans) -> None:
        self._engine, self._loans = engine, loans
        self._piece_bytes = piece_bytes(engine.size)
        # Only a reducescatter touches it.
        self._buffers = torch.empty(
            (_ROUNDS_IN_FLIGHT, engine.size, self._piece_bytes), dtype=torch.uint8, device="cpu"
        )
        # Made once, and read without torch, whose calls would cost as much as moving a MiB.
        count = _BYTES + 2 * engine.size
        table = memoryview(bytearray(8 * count * engine.size)).cast("q")
        self._terms = [table[term::count] for term in range(count)]
        members = dict(enumerate(engine.view(table, "int64").split(count)))
        self._exchange_of_terms = dict.fromkeys(members, members[engine.rank]), members

    def run(self, loan: _core.DealLoan) -> None:
        rank, size, view = self._engine.rank, self._engine.size, self._engine.view
        parts, output = [view(each, "uint8") for each in loan.parts()], loan.output()
        room = _ANY_ROOM if output is None else output.nbytes
        terms = self._gather([loan.fingerprint, room, *(each.nbytes for each in parts), *loan.rows])
        if _fit_together(terms, loan.reduces):
            incoming, rows = terms[_BYTES + rank].tolist(), terms[_BYTES + size + rank].tolist()
            target = view(self._loans.accept_deal(sum(incoming), rows), "uint8")
            self._move(loan, parts, [target] * size if loan.reduces else target.split(incoming))

    def _gather(self, own: list[int]) -> list[memoryview]:
        """Each of the terms, from every member."""
        for values, value in zip(self._terms, own, strict=True):
            values[self._engine.rank] = value
        self._engine.wait(self._engine.post(*self._exchange_of_terms, 0, 0))
        return self._terms

    def _move(self, loan: _core.DealLoan, parts: list[Tensor], targets: Sequence[Tensor]) -> None:
        engine, step = self._engine, self._piece_bytes
        rounds: deque[tuple[list[Any], list[Tensor], Tensor]] = deque()

        def finish_round() -> None:
            works, sources, target = rounds.popleft()
            engine.wait(works)
            # For an alltoall this copies the member's own piece. The core may refuse to write.
            self._loans.combine(loan, sources, target)

        longest = max(each.nbytes for each in [*parts, *targets])
        for number, start in enumerate(range(0, longest, step)):
            if len(rounds) == _ROUNDS_IN_FLIGHT:
                finish_round()
            pieces = [each[start : start + step] for each in parts]
            places = [each[start : start + step] for each in targets]
            own_place, sources = places[engine.rank], [pieces[engine.rank]]
            if loan.reduces:
                places = list(self._buffers[number % _ROUNDS_IN_FLIGHT, :, : len(own_place)])
                sources = [*places[: engine.rank], *sources, *places[engine.rank + 1 :]]
            works = engine.post(dict(enumerate(pieces)), dict(enumerate(places)), DEAL_TAG, 0)
            rounds.append((works, sources, own_place))
        while rounds:
            finish_round()


def _fit_together(terms: list[memoryview], reduces: bool) -> bool:
    """All members come to the same answer."""
    return len(set(terms[_SIGNATURE])) == 1 and all(
        set(sent) == {room} if reduces else room in (_ANY_ROOM, sum(sent))
        for room, sent in zip(terms[_ROOM], terms[_BYTES:], strict=False)
    )
