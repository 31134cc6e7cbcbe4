"""Joins one node's point-to-point messages to the other nodes', for one generation."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from shoal.runtime import _core
from shoal.runtime.base.doorbell import Doorbell
from shoal.runtime.base.threads import start_thread
from shoal.runtime.p2p.table_service import TableService
from shoal.runtime.p2p.window_service import WindowService
from shoal.runtime.protocol.collectives import Departed
from shoal.runtime.protocol.control import Generation
from shoal.runtime.protocol.p2p import Batch, Chunk, Label
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.transport.mesh import Mesh

# Small chunks for one node are sent together, up to this size.
_BATCH_BYTES = _core.CHUNK_BYTES
_LABEL_BYTES = 512
# Nothing rings the doorbell when a mutex is released.
_MUTEX_POLL_SECONDS = 0.001


class Forwarder:
    """Runs on a thread of its own, which never waits for a rank.

    A chunk stays in its sender's heap until the other node's receipt says that it has been read.
    So senders are held back across the network as they are within a node, and that bounds all that
    a daemon holds.
    """

    def __init__(
        self,
        mesh: Mesh,
        node: int,
        generation: Generation,
        descriptor: int,
        arena: SharedArena,
        shard_store: ShardStore,
        announce: Callable[[Departed], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.doorbell = Doorbell()
        self._mesh = mesh
        self._node = node
        self._node_of = [n for n, ranks in enumerate(generation.table.nodes) for _ in ranks]
        self._announce = announce
        self._on_failure = on_failure
        self._segment = _core.Segment(descriptor)
        self._endpoint = _core.DaemonEndpoint(descriptor, self.doorbell.descriptor)
        self._windows = WindowService(arena, self._segment, generation.table.size)
        self._tables = TableService(shard_store)
        self._outgoing: dict[int, list[Chunk]] = defaultdict(list)
        self._receipts: dict[int, list[int]] = defaultdict(list)
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        # By their offsets: how many nodes have yet to read each chunk sent, oldest first, and
        # where each delivered one came from.
        self._unread: dict[int, int] = {}
        self._delivered: dict[int, tuple[int, int | None]] = {}
        self._undelivered: deque[tuple[int, Chunk]] = deque()
        self._receipts_seen = 0
        self._leavers: deque[int] = deque()
        self._departures: deque[Departed] = deque()
        self._stopping = False
        self._thread = start_thread(self._serve)

    def note_leaver(self, rank: int) -> None:
        """One of this node's ranks has gone. Any thread may call the public methods."""
        self._leavers.append(rank)
        self.doorbell.ring()

    def note_departure(self, departed: Departed) -> None:
        self._departures.append(departed)
        self.doorbell.ring()

    def wait_signature(self) -> tuple[int, bytes] | None:
        """As the bridge's. The odd number says that any node may be the one waited for."""
        return (2 * self._receipts_seen + 1, b"p2p") if self._unread else None

    def stop(self) -> None:
        self._stopping = True
        self.doorbell.ring()
        self._thread.join()
        self.doorbell.close()
        # Unmapping the tables and windows takes time that grows with them.
        services = [self._windows, self._tables]
        del self._windows, self._tables
        start_thread(services.clear)

    def _serve(self) -> None:
        try:
            while True:
                is_last_round = self._stopping
                self._work()
                if is_last_round:
                    return
                is_blocked = self._windows.is_blocked or self._tables.is_blocked
                retry_at = time.monotonic() + _MUTEX_POLL_SECONDS if is_blocked else None
                self.doorbell.wait(self._mesh.server, self._mesh.delivery.deadline, retry_at)
        except Exception as error:
            self._on_failure(error)

    def _work(self) -> None:
        # Taken first, so that all their chunks are among those below.
        leavers = [self._leavers.popleft() for _ in range(len(self._leavers))]
        for node, batch in self._mesh.receive():
            self._unpack(node, batch)
        self._take_chunks()
        for offset in self._endpoint.take_returns():
            self._acknowledge(*self._delivered.pop(offset))
        self._deliver()
        for replies, receipts in (self._windows.advance(), self._tables.advance()):
            for rank, reply in replies:
                self._outgoing[self._node_of[rank]].append(reply)
            for rank, number in receipts:
                self._acknowledge(self._node_of[rank], number)
        self._dispatch()
        self._mesh.delivery.probe(time.monotonic())
        if leavers:
            self._announce(Departed(leavers, dict(self._sent)))
        self._settle_departures()

    def _take_chunks(self) -> None:
        for offset, label, recipients, data in self._endpoint.take():
            by_node: dict[int, dict[int, float]] = defaultdict(dict)
            for rank, weight in recipients.items():
                by_node[self._node_of[rank]][rank] = weight
            self._unread[offset] = len(by_node)
            for node, ranks in by_node.items():
                self._outgoing[node].append(Chunk(offset, Label(*label), ranks, data))

    def _unpack(self, node: int, batch: Batch) -> None:
        self._received[node] += 1
        for offset in batch.receipts:
            self._receipts_seen += offset == next(iter(self._unread))
            self._unread[offset] -= 1
            if not self._unread[offset]:
                del self._unread[offset]
                self._endpoint.release(offset)
        for chunk in batch.chunks:
            if chunk.label.for_daemon:
                (self._tables if self._tables.wants(chunk.label) else self._windows).accept(chunk)
            else:
                self._undelivered.append((node, chunk))

    def _deliver(self) -> None:
        while self._undelivered:
            node, chunk = self._undelivered[0]
            offset = self._endpoint.deliver(chunk.label, chunk.recipients, chunk.data)
            if offset is None:
                return
            self._delivered[offset] = node, chunk.number
            self._undelivered.popleft()

    def _acknowledge(self, node: int, number: int | None) -> None:
        if number is not None:
            self._receipts[node].append(number)

    def _dispatch(self) -> None:
        for node in self._outgoing.keys() | self._receipts.keys():
            batch: list[Chunk] = []
            size = 0
            for chunk in self._outgoing.pop(node, []):
                batch.append(chunk)
                if (size := size + len(chunk.data) + _LABEL_BYTES) >= _BATCH_BYTES:
                    self._send(node, batch)
                    batch, size = [], 0
            if batch or node in self._receipts:
                self._send(node, batch)

    def _send(self, node: int, chunks: list[Chunk]) -> None:
        self._sent[node] += 1
        self._mesh.send(node, Batch(chunks, self._receipts.pop(node, [])))

    def _settle_departures(self) -> None:
        """The news comes through the hub, and so may overtake a rank's last chunks."""
        for _ in range(0 if self._undelivered else len(self._departures)):
            departed = self._departures.popleft()
            node = self._node_of[departed.ranks[0]]
            if self._received[node] < departed.sent.get(self._node, 0):
                self._departures.append(departed)
            else:
                for rank in departed.ranks:
                    self._segment.note_departure(rank)
