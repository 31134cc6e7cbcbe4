"""Joins one node's queue to the other nodes', for one generation."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.runtime import _core
from shoal.runtime.base.doorbell import Doorbell
from shoal.runtime.base.threads import start_thread
from shoal.runtime.collectives.hub import Hub
from shoal.runtime.collectives.pipeline import Pipeline
from shoal.runtime.engines.drain import DRAIN_PAUSE, Drain
from shoal.runtime.engines.gloo_sockets import PATIENCE
from shoal.runtime.protocol import collectives
from shoal.runtime.protocol.collectives import JOIN_BEGINS, JOIN_ENDS, NO_KEY, HubMessage, Stall
from shoal.runtime.protocol.control import Generation
from shoal.runtime.protocol.requests import Set
from shoal.runtime.protocol.wire import Decoder, encode
from shoal.runtime.transport.mesh import Endpoint
from shoal.runtime.transport.tree import HUB, Tree

if TYPE_CHECKING:
    from shoal.runtime.engines.gloo import GlooEngine

# The hub is not told of waits that are shorter than so many seconds.
_SHORT_WAIT = 0.02
_NOTE, _SILENCE, _FAILURE = range(3)


@dataclass(frozen=True)
class BridgeHooks:
    """Called on the bridge's threads."""

    open_engine: "Callable[[], GlooEngine]"
    # Ends any wait in that engine, or for it.
    abort_engine: Callable[[], None]
    # Raises if one of that engine's connections has broken.
    check_engine: Callable[[], None]
    on_set: Callable[[Set], None]
    on_departure: Callable[[collectives.Departed], None]
    on_abort: Callable[[], None]
    on_failure: Callable[[Exception], None]
    on_dismissed: Callable[[], None]
    # Gets a node that does not answer, and for how many seconds it has not.
    on_silence: Callable[[int, float], None]


class Bridge:
    """The core's relay orders the requests and carries the small ones, and the pipeline the large.

    A thread of its own sees to the rest. The public methods are for the daemon's event loop.
    """

    def __init__(
        self,
        tree: Tree,
        endpoints: list[Endpoint],
        node: int,
        generation: Generation,
        descriptor: int,
        fusion_bytes: int,
        hooks: BridgeHooks,
    ) -> None:
        # The ranks ring the first, for the relay.
        self.doorbell, self._alarm = Doorbell(), Doorbell()
        self._tree = tree
        self._ranks = generation.table.nodes[node]
        self._generation = generation
        self._hooks = hooks
        self._segment = _core.Segment(descriptor)
        self._decoder = Decoder[HubMessage](HubMessage)
        self._relay = relay = _core.Relay(
            descriptor,
            tree.connect(node, endpoints),
            generation.number,
            node,
            len(endpoints),
            fusion_bytes,
            (JOIN_BEGINS, JOIN_ENDS),
            (self.doorbell.descriptor, self._alarm.descriptor),
        )
        self._hub = None
        if node == HUB:
            self._hub = Hub(generation.table, lambda message: relay.tell(encode(message), True))
        self._was_waiting = False
        self._coming_abort: tuple[collectives.Aborted, Drain] | None = None
        # The engine's call at the last look, and when to look again.
        self._engine_call = 0
        self._check_engine_at: float | None = None
        self._abort_sent = False
        self._stopping = False
        self._pipeline = Pipeline(
            relay,
            _core.Gateway(descriptor),
            node,
            hooks.open_engine,
            self._note_progress,
            self._fail,
        )
        self._thread = start_thread(self._serve)

    def wake(self) -> None:
        """Call this after aborting the segment."""
        self._alarm.ring()

    def send_to_hub(self, message: HubMessage) -> None:
        """Any thread may call this."""
        self._relay.tell(encode(message), False)

    @property
    def coming_abort(self) -> collectives.Aborted | None:
        """Another node's, while it waits here for a transfer."""
        coming = self._coming_abort
        return coming[0] if coming else None

    def wait_signature(self) -> tuple[int, bytes] | None:
        """Stays the same for as long as one wait for other nodes lasts. None if there is none."""
        calls, oldest = self._network_calls(), self._relay.waiting(0)[:1]
        return (calls, repr(oldest).encode()) if calls % 2 or oldest else None

    def stalls(self, own: list[Stall]) -> list[Stall]:
        """On the hub, those of the whole job. The other nodes pass theirs on, and have none."""
        if self._segment.ending():
            return []
        for serial, key, what in self._relay.waiting(_SHORT_WAIT):
            own = [*own, Stall(hash((serial, 0)), key, what, [])]
        if (calls := self._network_calls()) % 2:
            others = [
                rank for rank in range(self._generation.table.size) if rank not in self._ranks
            ]
            own = [*own, Stall(-calls, NO_KEY, "a transfer between nodes", others)]
        if self._hub:
            return self._hub.stalls(own)
        if own or self._was_waiting:
            self.send_to_hub(collectives.Waiting(own))
        self._was_waiting = bool(own)
        return []

    def stop(self) -> None:
        """The generation must have aborted, or the relay may be waiting for a rank."""
        self._stopping = True
        self.wake()
        self._thread.join()
        self._hooks.abort_engine()
        self._tree.early = self._relay.stop()
        self.doorbell.close()
        self._alarm.close()
        # It refers back to this, which would keep the segment mapped.
        del self._pipeline

    def _network_calls(self) -> int:
        """Grows while this node's engines get on, and is odd while one waits for other nodes."""
        counts = [self._pipeline.network_calls, *self._segment.loan_counts()[0]]
        return 2 * sum(counts) + any(count % 2 for count in counts)

    def _serve(self) -> None:
        while True:
            is_last_round = self._stopping
            for event in self._relay.take_events():
                self._attempt(self._handle, *event)
            self._attempt(self._follow_aborts)
            self._attempt(self._watch_engine)
            if is_last_round:
                return
            look_at = time.monotonic() + DRAIN_PAUSE if self._coming_abort else None
            self._alarm.wait(None, look_at, self._check_engine_at)

    def _attempt(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self._fail(error)

    def _handle(self, kind: int, node: int, text: bytes) -> None:
        if kind == _FAILURE:
            raise ConnectionError(text.decode())
        if kind == _SILENCE:
            self._hooks.on_silence(node, float(text))
        elif self._hub and node >= 0:
            self._hub.handle(node, self._decoder.decode(text))
        else:
            self._obey(self._decoder.decode(text))

    def _obey(self, message: HubMessage) -> None:
        match message:
            case Set():
                self._hooks.on_set(message)
            case collectives.Aborted():
                self._coming_abort = (message, Drain(self._network_calls))
            case collectives.Departed():
                self._hooks.on_departure(message)
            case collectives.Dismissed():
                self._hooks.on_dismissed()

    def _note_progress(self) -> None:
        """While transfers follow each other, the thread looks by itself now and then."""
        if not self._check_engine_at:
            self.wake()

    def _watch_engine(self) -> None:
        """Gloo may never return from a call during which a connection breaks."""
        now, pipeline = time.monotonic(), self._pipeline
        if now < (self._check_engine_at or now):
            return
        self._check_engine_at = None  # First, so that a transfer which begins now wakes this.
        is_busy = pipeline.network_calls % 2 or self._relay.shipments > pipeline.exchanged
        if is_busy and not self._abort_sent:
            earlier, self._engine_call = self._engine_call, pipeline.network_calls
            self._check_engine_at = now + PATIENCE
            if earlier % 2 and earlier == self._engine_call:
                self._hooks.check_engine()

    def _follow_aborts(self) -> None:
        if self._coming_abort:
            aborted, drain = self._coming_abort
            loans = min(self._segment.loan_counts()[1])
            drained = self._pipeline.delivered >= aborted.transfers and loans >= aborted.loans
            if drained or self._segment.ending() or drain.is_stuck():
                self._segment.abort(_core.AbortCause(aborted.cause), aborted.rank)
                self._coming_abort = None
        if not self._abort_sent and (ending := self._segment.ending()):
            self._abort_sent = True
            self._hooks.on_abort()
            done = self._pipeline.exchanged, max(self._segment.loan_counts()[1])
            self.send_to_hub(collectives.Aborted(int(ending[0]), ending[1], *done))

    def _fail(self, error: Exception) -> None:
        if not self._segment.ending():
            self._hooks.on_failure(error)
            self._segment.abort(_core.AbortCause.NETWORK_FAILED, self._ranks[0])
            self.wake()
