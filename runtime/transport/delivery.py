"""Delivers each message once and in order, over connections that break.

After a reset, ZeroMQ connects again without a word, and what was in flight is gone. So messages
are numbered, and kept until one in the other direction acknowledges them. A sender that has had no
acknowledgement for a while sends a *probe*. That travels behind the messages, so whichever of them
the reply does not acknowledge is lost, and not merely slow. Only then is anything sent again.
"""

import logging
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from shoal.runtime.protocol.wire import Decoder, Message, encode

logger = logging.getLogger(__name__)

M = TypeVar("M")

# The generation, the sender, the kind, the round of resending that a probe belongs to, the
# message's number or the last one before the probe, and how many the sender has received.
_HEADER = struct.Struct("!QIBIQQ")
_MESSAGE, _PROBE, _REPLY = range(3)
# A reset costs this many seconds. Less would put probes between the steps of more jobs.
_PROBE_AFTER = 0.2
_SLOWEST_PROBES = 1.0
# A peer that stays silent is reported after this many seconds, and then at intervals.
_FIRST_COMPLAINT, _COMPLAINT_PERIOD = 10.0, 60.0


@dataclass(slots=True)
class _Peer:
    # What a ROUTER socket knows it by.
    route: bytes = b""
    sent: int = 0
    received: int = 0
    unacknowledged: deque[bytes] = field(default_factory=deque)
    resends: int = 0
    # Since when its acknowledgement is awaited, and the times at which to act on that.
    since: float = 0.0
    probe_at: float = 0.0
    complain_at: float = 0.0


class Delivery(Generic[M]):
    """Has no socket or clock. `transmit(node, route, frame)` may lose any frame.

    Frames of an older generation are dropped, and those of a newer one kept for it.
    """

    def __init__(self, expected: Any, transmit: Callable[[int, bytes, bytes], object]) -> None:
        self._decoder = Decoder[M](expected)
        self._transmit = transmit
        self._early: list[tuple[bytes, bytes]] = []
        self.begin(0, 0, lambda *_: None)

    def begin(self, generation: int, node: int, on_silence: Callable[[int, float], None]) -> None:
        """`on_silence` gets a node that does not answer, and for how many seconds it has not."""
        self._generation, self._node, self._on_silence = generation, node, on_silence
        self._peers: dict[int, _Peer] = defaultdict(_Peer)
        self._ripe, self._early = self._early, []
        # When to call `probe`.
        self.deadline: float | None = None

    def send(self, nodes: Iterable[int], message: Message, now: float) -> None:
        body = encode(message)
        for node in nodes:
            peer = self._peers[node]
            if not peer.unacknowledged:
                self._await(peer, now)
            peer.sent += 1
            peer.unacknowledged.append(body)
            self._put(node, _MESSAGE, 0, peer.sent, body)

    def receive(
        self, arrivals: Iterable[tuple[bytes, bytes]], now: float
    ) -> Iterator[tuple[int, M]]:
        """Takes frames with their routes, and gives messages with their senders."""
        ripe, self._ripe = self._ripe, []
        for route, frame in [*ripe, *arrivals]:
            if len(frame) < _HEADER.size:
                logger.warning("shoal: ignored a message that is cut short")
                continue
            generation, node, kind, resends, number, acknowledged = _HEADER.unpack_from(frame)
            if generation > self._generation:
                self._early.append((route, frame))
            if generation != self._generation:
                continue
            peer = self._peers[node]
            peer.route = route
            self._acknowledge(peer, acknowledged, now)
            if kind == _MESSAGE and number == peer.received + 1:
                peer.received = number
                yield node, self._decoder.decode(memoryview(frame)[_HEADER.size :])
            elif kind == _PROBE:
                self._put(node, _REPLY, resends, number)
            elif kind == _REPLY and acknowledged < number and resends == peer.resends:
                self._resend(node, now)

    def probe(self, now: float) -> None:
        if self.deadline is None or now < self.deadline:
            return
        awaited = {node: peer for node, peer in self._peers.items() if peer.unacknowledged}
        for node, peer in awaited.items():
            waited = now - peer.since
            if now >= peer.probe_at:
                peer.probe_at = now + min(max(_PROBE_AFTER, waited / 4), _SLOWEST_PROBES)
                self._put(node, _PROBE, peer.resends, peer.sent)
            if now >= peer.complain_at:
                peer.complain_at = now + _COMPLAINT_PERIOD
                self._on_silence(node, waited)
        self.deadline = min((peer.probe_at for peer in awaited.values()), default=None)

    def _await(self, peer: _Peer, now: float) -> None:
        peer.since, peer.complain_at = now, now + _FIRST_COMPLAINT
        peer.probe_at = now + _PROBE_AFTER
        self.deadline = min(peer.probe_at, self.deadline or peer.probe_at)

    def _acknowledge(self, peer: _Peer, count: int, now: float) -> None:
        newly = min(count, peer.sent) - (peer.sent - len(peer.unacknowledged))
        for _ in range(newly):
            peer.unacknowledged.popleft()
        if newly > 0 and peer.unacknowledged:
            self._await(peer, now)

    def _resend(self, node: int, now: float) -> None:
        peer = self._peers[node]
        peer.resends += 1  # So the replies to probes that are still on their way cause no more.
        self._await(peer, now)
        first = peer.sent - len(peer.unacknowledged) + 1
        for number, body in enumerate(peer.unacknowledged, first):
            self._put(node, _MESSAGE, 0, number, body)

    def _put(self, node: int, kind: int, resends: int, number: int, body: bytes = b"") -> None:
        peer = self._peers[node]
        header = _HEADER.pack(self._generation, self._node, kind, resends, number, peer.received)
        self._transmit(node, peer.route, header + body)
