"""Reduces and moves large host tensors where they lie, when the daemons would only add copies.

That goes for any alltoall or reducescatter, in which each rank gets other data, and for the rest
when every node has one rank.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.runtime import _core
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.base.threads import start_thread
from shoal.runtime.engines.drain import DRAIN_PAUSE, Drain
from shoal.runtime.engines.gloo_sockets import PATIENCE, GlooSockets

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine

# Smaller ones gain more from being fused, which the daemons do.
_LEAST_BYTES = 1 << 20
# What a deal's members tell each other about each pair of them. It should not outweigh the data.
_TERMS_BYTES = 16
# At a time, so that the levels of the tree overlap.
_BROADCAST_BYTES = 16 << 20
# A peer's death breaks its connections too. Its daemon's word, which names the true cause, is
# awaited for this many seconds.
_NEWS_SECONDS = 0.25
# For peers to stop too, before their connections are reset. A write that fails can deadlock Gloo.
_SETTLING_SECONDS = 0.01
_CLOSING_SECONDS, _CLOSING_SECONDS_AFTER_FAULT = 2.0, 0.05

_Work = _core.Loan | _core.DealLoan | memoryview | None


class InPlaceEngine:
    """Takes the queue's loans until the generation ends. The daemon ends it after `on_failure`.

    That also gets whether the engine has stopped. If not, a peer may only have left in good order.
    """

    def __init__(
        self,
        queue: _core.Queue,
        table: RankTable,
        local_rank: int,
        sockets: GlooSockets,
        open_engine: "Callable[[], GlooEngine]",
        on_failure: Callable[[Exception, bool], None],
    ) -> None:
        self._segment, self._local_rank = queue.segment, local_rank
        self._loans = queue.lend_from(
            max(_LEAST_BYTES, _TERMS_BYTES * table.size**2),
            _LEAST_BYTES if len(table.nodes) == table.size else None,
        )
        self._sockets, self._open_engine, self._on_failure = sockets, open_engine, on_failure
        self._has_work, self._has_ended = threading.Event(), threading.Event()
        self._is_idle, self._turns, self._has_stopped = True, 0, False
        self._watches: list[threading.Thread] = []
        self._runner = start_thread(self._serve)

    def close(self) -> None:
        """Call this after the queue's `leave`. A thread that is stuck in Gloo is left behind."""
        self._loans.close()
        for each in self._watches:
            each.join()
        self._runner.join(_CLOSING_SECONDS if self._is_orderly() else _CLOSING_SECONDS_AFTER_FAULT)

    def _is_orderly(self) -> bool:
        return (self._segment.ending() or [None])[0] == _core.AbortCause.RANK_LEFT

    def _serve(self) -> None:
        if not (loan := self._take(is_idle=True)):
            return
        # Many jobs never lend anything, and every thread slows their recovery.
        self._watches = list(map(start_thread, (self._watch_connections, self._let_go_at_the_end)))
        engine = None
        try:
            engine = self._open_engine()
            self._run(engine, loan)
        except Exception as error:
            self._has_stopped = True
            self._report(error)
        # Peers may still be finishing an earlier one.
        self._has_ended.wait()
        if engine:
            engine.close()

    def _run(self, engine: "GlooEngine", work: _Work) -> None:
        from shoal.runtime.engines.deals import Deals
        from shoal.runtime.engines.reductions import Job

        reductions, loans = engine.reductions, self._loans
        deals = Deals(engine, loans)
        if reductions.wants_openings:
            loans.allow_openings()
        while work is not None or not reductions.is_idle():
            if isinstance(work, _core.Loan) and work.root is None:
                source, target = (
                    engine.view(each(), "uint8") for each in (work.input, work.output)
                )
                combine = functools.partial(loans.combine, work)
                reductions.add(Job(source, target, combine, work.openers, loans.give_back))
            elif isinstance(work, _core.Loan | _core.DealLoan):
                # Loans are given back in order.
                while not reductions.is_idle():
                    reductions.advance()
                if isinstance(work, _core.DealLoan):
                    deals.run(work)
                else:
                    self._broadcast(engine, work)
                loans.give_back()
            elif work is not None:
                reductions.open(engine.view(work, "uint8"))
            else:
                reductions.advance()
            work = self._take(reductions.is_idle())

    def _broadcast(self, engine: "GlooEngine", loan: _core.Loan) -> None:
        assert loan.root is not None
        sources, targets = (
            engine.view(each(), "uint8").split(_BROADCAST_BYTES)
            for each in (loan.input, loan.output)
        )
        is_root = loan.root == engine.rank
        for source, target in zip(sources, targets, strict=True):
            engine.broadcast(source if is_root else target, loan.root)
            # Even a copy of nothing tells the daemon that the engine gets on.
            copied = len(source) * (is_root and source.data_ptr() != target.data_ptr())
            self._loans.combine(loan, [source[:copied]], target[:copied])

    def _take(self, is_idle: bool) -> _Work:
        self._is_idle = is_idle
        work = self._loans.take(is_idle)
        self._is_idle, self._turns = False, self._turns + 1
        if is_idle:
            self._has_work.set()
        return work

    def _watch_connections(self) -> None:
        """Gloo may never return from a call during which a connection breaks."""
        turns = -1
        while not self._has_ended.wait(PATIENCE):
            self._has_work.clear()
            earlier, turns = turns, self._turns
            if self._is_idle and not self._has_ended.is_set():
                self._has_work.wait()
            elif turns == earlier:
                try:
                    self._sockets.check()
                except ConnectionError as error:
                    self._report(error)
                    return

    def _report(self, error: Exception) -> None:
        if not self._has_ended.wait(_NEWS_SECONDS):
            self._on_failure(error, self._has_stopped)

    def _catch_up(self) -> None:
        """With a rank of this node that has left. The daemon waits for those of other nodes."""
        counts, place = self._segment.loan_counts, self._local_rank
        wanted, drain = max(counts()[1]), Drain(lambda: counts()[0][place])
        while counts()[1][place] < wanted and not self._has_stopped and not drain.is_stuck():
            time.sleep(DRAIN_PAUSE)

    def _let_go_at_the_end(self) -> None:
        self._segment.wait_for_abort()
        if self._is_orderly():
            self._catch_up()
        # Gloo must neither write to what the script restores, nor send it to a peer.
        if self._loans.close():
            self._sockets.cut()
            time.sleep(_SETTLING_SECONDS + self._sockets.round_trip)
            self._sockets.sever()
        self._loans.recall()
        self._has_ended.set()
        self._has_work.set()
