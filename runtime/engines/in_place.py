"""Reduces large host tensors where they lie, when every node has one rank.

There is then nothing to reduce within a node, so copies to and from its daemon would be pure cost.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from shoal.runtime import _core
from shoal.runtime.base.threads import start_thread
from shoal.runtime.engines.gloo_sockets import PATIENCE, GlooSockets

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine

# Smaller ones gain more from being fused, which the daemons do.
_LEAST_BYTES = 1 << 20
# A peer's death breaks its connections too. Its daemon's word, which names the true cause, is
# awaited for this many seconds.
_NEWS_SECONDS = 0.25
_STUCK_SECONDS = 0.05


class InPlaceEngine:
    """Takes the queue's loans until the generation ends. The daemon ends it after `on_failure`."""

    def __init__(
        self,
        queue: _core.Queue,
        sockets: GlooSockets,
        open_engine: "Callable[[], GlooEngine]",
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._segment, self._loans = queue.segment, queue.lend_from(_LEAST_BYTES)
        self._sockets, self._open_engine, self._on_failure = sockets, open_engine, on_failure
        self._has_work, self._has_ended = threading.Event(), threading.Event()
        self._was_cut = False
        self._runner, self._closer = (
            start_thread(self._serve),
            start_thread(self._let_go_at_the_end),
        )

    def close(self) -> None:
        """Call this after the queue's `leave`. A thread that is stuck in Gloo is left behind."""
        self._closer.join()
        self._runner.join(_STUCK_SECONDS if self._was_cut else None)

    def _serve(self) -> None:
        if not (loan := self._loans.take(True)):
            return
        watch = start_thread(self._watch_connections)
        engine = None
        try:
            engine = self._open_engine()
            self._reduce(engine, loan)
        except Exception as error:
            self._fail(error)
        # Peers may still be finishing an earlier one.
        self._has_ended.wait()
        watch.join()
        if engine:
            engine.close()

    def _reduce(self, engine: "GlooEngine", work: _core.Loan | memoryview | None) -> None:
        from shoal.runtime.engines.reductions import Job

        reductions, loans = engine.reductions, self._loans
        if reductions.wants_openings:
            loans.allow_openings()
        while work is not None or not reductions.is_idle():
            if isinstance(work, _core.Loan):
                source, target = (
                    engine.view(each(), "uint8") for each in (work.input, work.output)
                )
                combine = functools.partial(loans.combine, work)
                reductions.add(Job(source, target, combine, work.openers, loans.give_back))
                self._has_work.set()
            elif work is not None:
                reductions.open(engine.view(work, "uint8"))
            else:
                reductions.advance()
            work = loans.take(reductions.is_idle())

    def _watch_connections(self) -> None:
        """Gloo does not wake a call whose connection breaks in the middle of a message."""
        steps = 0
        while not self._has_ended.wait(PATIENCE):
            self._has_work.clear()
            earlier, steps = steps, self._segment.loan_counts()[0]
            if steps % 2 == 0 and not self._has_ended.is_set():
                self._has_work.wait()
            elif steps == earlier:
                try:
                    self._sockets.check()
                except ConnectionError as error:
                    self._on_failure(error)
                    return

    def _fail(self, error: Exception) -> None:
        if not self._has_ended.wait(_NEWS_SECONDS):
            self._on_failure(error)

    def _let_go_at_the_end(self) -> None:
        self._segment.wait_for_abort()
        self._was_cut = self._loans.close()
        if self._was_cut:
            # Gloo must neither write to what the script restores, nor send it to a peer.
            self._sockets.cut()
            self._sockets.wait_until_closed()
        self._loans.recall()
        self._has_ended.set()
        self._has_work.set()
