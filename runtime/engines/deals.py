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

    def run(self, loan: _core.DealLoan) -> None:
        rank, size, view = self._engine.rank, self._engine.size, self._engine.view
        parts, output = [view(each, "uint8") for each in loan.parts()], loan.output()
        room = _ANY_ROOM if output is None else output.nbytes
        terms = self._gather([loan.fingerprint, room, *map(len, parts), *loan.rows])
        if _fit_together(terms, loan.reduces):
            incoming, rows = terms[:, _BYTES + rank :: size].T.tolist()
            target = view(self._loans.accept_deal(sum(incoming), rows), "uint8")
            self._move(loan, parts, [target] * size if loan.reduces else target.split(incoming))

    def _gather(self, own: list[int]) -> Tensor:
        terms = torch.tensor(own, dtype=torch.int64, device="cpu").repeat(self._engine.size, 1)
        self._engine.allgather(terms.view(-1))
        return terms

    def _move(self, loan: _core.DealLoan, parts: list[Tensor], targets: Sequence[Tensor]) -> None:
        engine, step = self._engine, self._piece_bytes
        rounds: deque[tuple[list[Any], list[Tensor], Tensor]] = deque()

        def finish_round() -> None:
            works, sources, target = rounds.popleft()
            engine.wait(works)
            # For an alltoall this copies the member's own piece. The core may refuse to write.
            self._loans.combine(loan, sources, target)

        for number, start in enumerate(range(0, max(map(len, [*parts, *targets])), step)):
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


def _fit_together(terms: Tensor, reduces: bool) -> bool:
    """All members come to the same answer."""
    rooms, sent = terms[:, _ROOM], terms[:, _BYTES : _BYTES + len(terms)]
    fits = sent == rooms if reduces else (sent.sum(0) == rooms) | (rooms == _ANY_ROOM)
    return bool(fits.all() and (terms[:, _SIGNATURE] == terms[0, _SIGNATURE]).all())
