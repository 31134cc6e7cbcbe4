"""Joins one node's queue to the other nodes', for one generation."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.runtime import _core
from shoal.runtime.base.doorbell import Doorbell
from shoal.runtime.base.errors import PeerLost
from shoal.runtime.collectives.exchange import Inbox
from shoal.runtime.collectives.hub import Hub
from shoal.runtime.collectives.pipeline import Pipeline
from shoal.runtime.collectives.sequencer import batches
from shoal.runtime.protocol import collectives
from shoal.runtime.protocol.collectives import Announcement, HubMessage, Stall
from shoal.runtime.protocol.control import Generation
from shoal.runtime.protocol.requests import Set
from shoal.runtime.transport.star import HUB, Star

if TYPE_CHECKING:
    from shoal.runtime.engines.engine import Engine

# A rank that leaves has often finished a transfer that is still arriving here. The abort waits this
# many seconds for that.
_DRAIN_LIMIT = 10.0
# With more than one transfer queued the link never idles; with fewer, more requests fuse.
_TRANSFERS_AHEAD = 2
_ANNOUNCEMENT_OVERHEAD = 1024
# An engine call that lasts this many seconds is checked for a broken connection.
_ENGINE_PATIENCE = 0.2


@dataclass(frozen=True)
class BridgeHooks:
    """Called on the bridge's threads."""

    open_engine: "Callable[[], Engine]"
    # Ends any wait in that engine, or for it.
    abort_engine: Callable[[], None]
    # Raises if one of that engine's connections has broken.
    check_engine: Callable[[], None]
    on_set: Callable[[Set], None]
    on_departure: Callable[[collectives.Departed], None]
    on_abort: Callable[[], None]
    on_failure: Callable[[Exception], None]
    on_dismissed: Callable[[], None]


class Bridge:
    """Runs on a thread of its own. The public methods are for the daemon's event loop."""

    def __init__(
        self,
        star: Star,
        node: int,
        generation: Generation,
        descriptor: int,
        fusion_bytes: int,
        hooks: BridgeHooks,
    ) -> None:
        self.doorbell = Doorbell()
        self._star = star
        self._node = node
        self._ranks = generation.table.nodes[node]
        self._generation = generation
        self._hooks = hooks
        self._segment = _core.Segment(descriptor)
        self._gateway = _core.Gateway(descriptor)
        self._inbox = Inbox(self._gateway)
        self._pipeline = Pipeline(self._gateway, node, hooks.open_engine, self.wake, self._fail)
        self._hub = None
        if node == HUB:
            self._hub = Hub(generation.table, fusion_bytes, star.send, self._obey)
        self._announced: dict[bytes, _core.Matched] = {}
        # An empty announcement tells the hub that this node is listening.
        self._outgoing: deque[HubMessage] = deque([collectives.Announce([])])
        self._was_waiting = False
        self._coming_abort: tuple[collectives.Aborted, float] | None = None
        # The engine's call at the last look, and when to look again.
        self._engine_call = 0
        self._check_engine_at: float | None = None
        self._abort_sent = False
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Call this after aborting the segment."""
        self.doorbell.ring()

    def send_to_hub(self, message: HubMessage) -> None:
        self._outgoing.append(message)
        self.wake()

    def wait_signature(self) -> tuple[int, bytes] | None:
        """Stays the same for as long as one wait for other nodes lasts. None if there is none."""
        calls, requests = self._pipeline.network_calls, list(self._announced)
        return (calls, b"".join(requests[:1])) if calls % 2 or requests else None

    def stalls(self, own: list[Stall]) -> list[Stall]:
        """On the hub, those of the whole job. The other nodes pass theirs on, and have none."""
        if self._segment.ending():
            return []
        if (calls := self._pipeline.network_calls) % 2:
            others = [
                rank for rank in range(self._generation.table.size) if rank not in self._ranks
            ]
            own = [*own, Stall(-calls, bytes(16), "a transfer between nodes", others)]
        if self._hub:
            return self._hub.stalls(own)
        if own or self._was_waiting:
            self.send_to_hub(collectives.Waiting(own))
        self._was_waiting = bool(own)
        return []

    def stop(self) -> None:
        """The generation must have aborted, or the thread may be waiting for a rank."""
        self._stopping = True
        self.wake()
        self._thread.join()
        self._hooks.abort_engine()
        self._pipeline.stop()
        self.doorbell.close()
        # Both refer back to this, which would keep the segment mapped.
        del self._hub, self._pipeline

    def _serve(self) -> None:
        while True:
            is_last_round = self._stopping
            try:
                self._work()
            except Exception as error:
                self._fail(error)
            if is_last_round:
                return
            abort_at = self._coming_abort[1] if self._coming_abort else None
            probe_at = self._star.delivery.deadline
            self.doorbell.wait(self._star.socket, abort_at, probe_at, self._check_engine_at)

    def _work(self) -> None:
        self._announce()
        while self._outgoing:
            self._tell_hub(self._outgoing.popleft())
        for node, message in self._star.receive():
            if self._hub:
                self._hub.handle(node, message)
            else:
                self._obey(message)
        pipeline = self._pipeline
        while self._hub and pipeline.accepted - pipeline.delivered < _TRANSFERS_AHEAD:
            if not self._hub.start_next_transfer():
                break
        self._follow_aborts()
        self._star.delivery.probe(now := time.monotonic())
        self._watch_engine(now)

    def _watch_engine(self, now: float) -> None:
        """Gloo does not wake a call whose connection breaks in the middle of a message."""
        pipeline = self._pipeline
        if pipeline.accepted == pipeline.exchanged or self._abort_sent:
            self._check_engine_at = None
        elif now >= (self._check_engine_at or now):
            earlier, self._engine_call = self._engine_call, pipeline.network_calls
            self._check_engine_at = now + _ENGINE_PATIENCE
            if earlier % 2 and earlier == self._engine_call:
                self._hooks.check_engine()

    def _announce(self) -> None:
        announcements = []
        for matched in self._gateway.take_matched():
            announcements.append(Announcement(*matched.announcement()))
            self._announced[announcements[-1].key] = matched
        for batch in batches(
            announcements, lambda each: len(each.payload) + _ANNOUNCEMENT_OVERHEAD
        ):
            self._tell_hub(collectives.Announce(batch))

    def _obey(self, message: HubMessage) -> None:
        take = self._announced.pop
        # After an abort the ranks take no more records, but the other nodes still need the hub.
        with contextlib.suppress(PeerLost):
            match message:
                case collectives.ReducedBatch(results):
                    self._inbox.deliver([(take(result.key), result) for result in results])
                case collectives.Delegate(keys):
                    windows = [(take(key), 0, 0, 0, 0, 0, True) for key in keys]
                    self._gateway.append(_core.Route.DELEGATED, windows)
                case collectives.Transfer(items):
                    self._pipeline.submit(message, [take(item.key) for item in items])
                case collectives.Wanted(requests, nodes) if self._node in nodes:
                    self._ask_for_contributions(requests)
                case Set():
                    self._hooks.on_set(message)
                case collectives.Aborted():
                    self._coming_abort = (message, time.monotonic() + _DRAIN_LIMIT)
                case collectives.Departed():
                    self._hooks.on_departure(message)
                case collectives.Dismissed():
                    self._hooks.on_dismissed()

    def _ask_for_contributions(self, requests: list[tuple[bytes, bytes]]) -> None:
        for key, submission in requests:
            if key not in self._announced:
                self._gateway.add_missing_contribution(key, submission)

    def _follow_aborts(self) -> None:
        if self._coming_abort:
            aborted, deadline = self._coming_abort
            drained = self._pipeline.delivered >= aborted.transfers
            if drained or self._segment.ending() or time.monotonic() >= deadline:
                self._segment.abort(_core.AbortCause(aborted.cause), aborted.rank)
                self._coming_abort = None
        if not self._abort_sent and (ending := self._segment.ending()):
            self._abort_sent = True
            self._hooks.on_abort()
            self._tell_hub(collectives.Aborted(int(ending[0]), ending[1], self._pipeline.exchanged))

    def _tell_hub(self, message: HubMessage) -> None:
        if self._hub:
            self._hub.handle(HUB, message)
        else:
            self._star.send([HUB], message)

    def _fail(self, error: Exception) -> None:
        if not self._segment.ending():
            self._hooks.on_failure(error)
            self._segment.abort(_core.AbortCause.NETWORK_FAILED, self._ranks[0])
            self.wake()
