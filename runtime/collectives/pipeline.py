"""Runs transfers: reduce within the node, exchange among the daemons, share the result.

The ranks do the first and the last as records in their log, so the log never waits for the network.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.runtime import _core
from shoal.runtime.base.threads import start_thread
from shoal.runtime.collectives.exchange import (
    SLOT_BYTES,
    SLOTS,
    Item,
    Piece,
    Transfer,
    TransferRound,
    rounds,
)
from shoal.runtime.protocol.collectives import aligned

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine


class Pipeline:
    """Has a thread of its own, which ends when the relay stops.

    It calls `on_progress` around each transfer, or `on_error` once.
    """

    def __init__(
        self,
        relay: _core.Relay,
        gateway: _core.Gateway,
        node: int,
        open_engine: "Callable[[], GlooEngine]",
        on_progress: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._relay = relay
        self._gateway = gateway
        self._node = node
        self._open_engine = open_engine
        self._on_progress = on_progress
        self._on_error = on_error
        self._slots = itertools.cycle(range(1, SLOTS))
        # The log position at which each slot has been emptied.
        self._emptied_at = [0] * SLOTS
        # Counts of transfers: past the network, and handed to the ranks in full.
        self.exchanged = self.delivered = 0
        # Odd while the thread waits for other nodes.
        self.network_calls = 0
        start_thread(self._serve)

    def _serve(self) -> None:
        """It closes the engine last, which frees peers that wait in theirs."""
        engine = None
        try:
            while work := self._relay.next_work():
                if isinstance(work, _core.Opening):
                    assert engine
                    self._open(engine, work)
                    continue
                items, dtype, op, openers, requests = work
                self._on_progress()
                if engine is None:
                    self.network_calls += 1
                    engine = self._open_engine()
                    self.network_calls += 1
                    self._relay.allow_openings(SLOT_BYTES * engine.reductions.wants_openings)
                transfer = Transfer([Item(*each) for each in items], dtype, op, openers)
                self._run(engine, transfer, requests)
                self._relay.finish_shipment()
                self._on_progress()
        except Exception as error:
            self._on_error(error)
            # Peers may still be finishing an earlier transfer, so the engine stays open.
            while self._relay.next_work():
                pass
        if engine:
            engine.close()

    def _open(self, engine: "GlooEngine", opening: _core.Opening) -> None:
        """The relay has had the ranks put the first round into the first slot."""
        self._gateway.wait_until_run(opening.position)
        data = memoryview(self._gateway)[: aligned(opening.size)]
        self.network_calls += 1
        self._on_progress()
        engine.reductions.open(engine.view(data, "uint8"))
        self.network_calls += 1

    def _run(self, engine: "GlooEngine", transfer: Transfer, requests: list[_core.Matched]) -> None:
        totals = [(sum(item.sizes), item.rows) for item in transfer.items]

        def append(route: _core.Route, pieces: list[Piece], slot: int, finish: bool = False) -> int:
            windows = [
                (requests[item], offset, size, slot * SLOT_BYTES + in_slot, *totals[item], finish)
                for item, offset, size, in_slot in pieces
            ]
            return self._gateway.append(route, windows)

        def fill(upcoming: TransferRound) -> tuple[TransferRound, int, int]:
            slot = next(self._slots)
            self._gateway.wait_until_run(self._emptied_at[slot])
            return upcoming, slot, append(_core.Route.CONTRIBUTE, upcoming.contributions, slot)

        planned, openers = rounds(transfer, self._node), transfer.openers
        filling = map(fill, planned)
        following = (next(planned), 0, 0) if openers >> self._node & 1 else next(filling, None)
        while following:
            (current, slot, filled_at), following = following, next(filling, None)
            if current.contributions:
                self._gateway.wait_until_run(filled_at)
            self._exchange(engine, transfer, current, slot)
            transfer = transfer._replace(openers=0)
            self._emptied_at[slot] = append(_core.Route.DELIVER, current.deliveries, slot)
        self.exchanged += 1
        append(_core.Route.DELIVER, [Piece(item, 0, 0, 0) for item in range(len(totals))], 0, True)
        self.delivered += 1

    def _exchange(
        self, engine: "GlooEngine", transfer: Transfer, current: TransferRound, slot: int
    ) -> None:
        start, size = slot * SLOT_BYTES, current.width * max(1, len(current.senders))
        tensor = engine.view(memoryview(self._gateway)[start : start + size], transfer.dtype)
        self.network_calls += 1
        if transfer.op is not None:
            engine.allreduce(tensor, transfer.op, transfer.openers)
        elif len(current.senders) == 1:
            engine.broadcast(tensor, current.senders[0])
        else:
            engine.allgather(tensor)
        self.network_calls += 1
