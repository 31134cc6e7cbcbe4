"""One generation on one node. It is replaced whole, and never repaired."""

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from shoal.runtime import _core
from shoal.runtime._core import AbortCause
from shoal.runtime.base.threads import start_thread
from shoal.runtime.collectives.bridge import Bridge, BridgeHooks
from shoal.runtime.collectives.exchange import EXCHANGE_BYTES
from shoal.runtime.daemon.clients import Client
from shoal.runtime.daemon.key_values import KeyValueStore
from shoal.runtime.daemon.memory import Memory
from shoal.runtime.daemon.peers import Peers
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.p2p.forwarder import Forwarder
from shoal.runtime.protocol.collectives import Departed, Stall
from shoal.runtime.protocol.control import Generation, Regroup
from shoal.runtime.protocol.requests import EngineFailed, Set

_DEPARTURES = (AbortCause.RANK_LEFT, AbortCause.RANK_DIED)


class _Links(NamedTuple):
    """The threads that work with other nodes."""

    bridge: Bridge
    forwarder: Forwarder


class NodeGeneration:
    """Owns the segment, the key-value store and the links. Use it on the event loop.

    `generation.address` is this node's. Nothing calls back once `end` has been called.
    Both callbacks get the other end's name first.
    """

    def __init__(
        self,
        generation: Generation,
        node: int,
        cores: int,
        fusion_bytes: int,
        memory: Memory,
        on_network_failure: Callable[[str, str], None],
        on_silence: Callable[[str, float], None],
    ) -> None:
        self._generation = generation
        self._node = node
        self._fusion_bytes = fusion_bytes
        self._memory = memory
        self._on_network_failure = on_network_failure
        self._on_silence = on_silence
        self._hosts: list[str] = []
        self._loop = asyncio.get_running_loop()
        self._links: _Links | None = None
        self._asked: set[Regroup] = set()
        self._has_ended = False
        self.number, self.ranks = generation.number, generation.table.nodes[node]
        exchange_bytes = EXCHANGE_BYTES * (len(generation.table.nodes) > 1)
        self._descriptor = _core.create_segment(
            self.ranks, generation.table.size, cores, fusion_bytes, exchange_bytes
        )
        self.segment = _core.Segment(self._descriptor)
        self.key_values = KeyValueStore()
        self.seated: dict[int, Client] = {}
        # Set once it has aborted and no other node needs this one for it.
        self.dismissed = asyncio.Event()

    def connect(self, peers: Peers, store_address: str) -> None:
        generation, node = self._generation, self._node
        self._hosts = [each.host for each in peers.endpoints]
        on_silence = self._on_loop(self._note_silence)
        peers.mesh.begin(self.number, node, peers.endpoints, on_silence)
        open_engine, connections = peers.new_engine(
            (store_address, self.number), node, generation.address
        )
        hooks = BridgeHooks(
            open_engine=open_engine,
            abort_engine=connections.cut,
            check_engine=connections.check,
            on_set=self._on_loop(self.key_values.put),
            on_departure=self._on_loop(self._on_departure),
            on_abort=self._on_loop(self._pass_abort_on),
            on_failure=self._on_loop(functools.partial(self._explain, connections)),
            on_dismissed=self._on_loop(self.dismissed.set),
            on_silence=on_silence,
        )
        bridge = Bridge(
            peers.tree,
            peers.endpoints,
            node,
            generation,
            self._descriptor,
            self._fusion_bytes,
            hooks,
        )
        forwarder = Forwarder(
            peers.mesh,
            node,
            generation,
            self._descriptor,
            self._memory.arena,
            self._memory.shard_store,
            bridge.send_to_hub,
            self._on_loop(self._on_p2p_failure),
        )
        self._links = _Links(bridge, forwarder)

    def seat(self, clients: Sequence[Client]) -> None:
        """Hands the segment to the workers, which are in the order of their ranks."""
        descriptors = [self._descriptor, *(each.doorbell.descriptor for each in self._links or ())]
        self.seated = dict(zip(self.ranks, clients, strict=True))
        for rank, client in self.seated.items():
            client.on_close = functools.partial(self._on_close, rank)
            if client.closed:
                client.on_close()
            client.send(msgspec.structs.replace(self._generation, rank=rank), descriptors)
        os.close(self._descriptor)

    def watch_lives(self, on_death: Callable[[int], None]) -> None:
        """Reports a rank's death well before its process has gone. It takes a thread for each."""
        report = self._on_loop(on_death)

        def watch(segment: _core.Segment, place: int, rank: int) -> None:
            if segment.wait_for_death(place):
                report(rank)

        for place, rank in enumerate(self.ranks):
            start_thread(watch, self.segment, place, rank)

    def share(self, entry: Set) -> None:
        (self._links.bridge.send_to_hub if self._links else self.key_values.put)(entry)

    def note_engine_failure(self, failure: EngineFailed) -> None:
        """Of the engine in one of this node's workers."""
        if not self._links or self.segment.ending():
            return
        if coming := self._links.bridge.coming_abort:
            # A rank that has left has closed its connections. The others may still finish.
            if failure.has_stopped or coming.cause != int(AbortCause.RANK_LEFT):
                self.abort(AbortCause(coming.cause), coming.rank)
        else:
            nodes, lost = enumerate(self._generation.table.nodes), set(failure.lost)
            self._report([node for node, ranks in nodes if lost & set(ranks)], failure.reason)
            self.abort(AbortCause.NETWORK_FAILED, self.ranks[0])

    def ask_to_regroup(self, request: Regroup) -> None:
        for client in self.seated.values() if request not in self._asked else ():
            client.send(request)
        self._asked.add(request)

    def stalls(self) -> list[Stall]:
        stalls = [Stall(*each) for each in self.segment.stalls()]
        stalls = self._links.bridge.stalls(stalls) if self._links else stalls
        return stalls + [Stall(*each) for each in self.segment.noticed_waits()]

    def wait_signature(self) -> tuple[int, bytes] | None:
        if not self._links or self.segment.ending():
            return None
        return self._links.bridge.wait_signature() or self._links.forwarder.wait_signature()

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        """Returns the rank whose leaving ended the generation first, if one did."""
        self.segment.abort(cause, rank)
        if cause not in _DEPARTURES:
            self.segment.break_off()
        self._pass_abort_on()
        first_cause, culprit = self.segment.ending() or (cause, rank)
        return culprit if first_cause in _DEPARTURES else None

    async def wait_for_abort(self) -> None:
        await asyncio.to_thread(self.segment.wait_for_abort)
        self._pass_abort_on()

    def is_p2p_needed(self) -> bool:
        """Whether ranks that are still at work, after others have left, may need this daemon."""
        if self.segment.is_broken():
            return False
        own = self.ranks if self.segment.is_p2p_used() else ()
        has_unread = self._links and self._links.forwarder.wait_signature()
        everyone = range(self._generation.table.size)
        users = everyone if self._memory.arena.size or has_unread else own
        return not all(map(self.segment.has_left, users))

    def end(self) -> None:
        self.abort(AbortCause.DAEMON_LOST)
        self._has_ended = True
        for link in reversed(self._links or ()):
            link.stop()
        # These refer back to this, which would keep the segment mapped.
        self._links, self.seated = None, {}

    def _on_loop(self, function: Callable[..., object]) -> Callable[..., None]:
        """A form of the function for other threads."""

        def call(*arguments: object) -> None:
            if not self._has_ended:
                function(*arguments)

        def schedule(*arguments: object) -> None:
            self._loop.call_soon_threadsafe(call, *arguments)

        return schedule

    def _pass_abort_on(self) -> None:
        self.key_values.close()
        self._memory.commits.cancel_fetch()
        if self._links:
            self._links.bridge.wake()
        else:
            self.dismissed.set()

    def _on_departure(self, departed: Departed) -> None:
        assert self._links
        self._links.forwarder.note_departure(departed)

    def _note_silence(self, node: int, seconds: float) -> None:
        if not self.segment.ending():
            self._on_silence(self._hosts[node], seconds)

    def _explain(self, connections: GlooSockets, error: Exception) -> None:
        self._report(connections.lost_members(), f"{type(error).__name__}: {error}")

    def _report(self, lost: list[int], reason: str) -> None:
        if lost:
            hosts = ", ".join(self._hosts[node] for node in lost)
            self._on_network_failure(hosts, "it was reset, or timed out")
        else:
            self._on_network_failure(self._others(), reason)

    def _others(self) -> str:
        return self._hosts[1 - self._node] if len(self._hosts) == 2 else "the other nodes"

    def _on_p2p_failure(self, error: Exception) -> None:
        self._on_network_failure(self._others(), f"{type(error).__name__}: {error}")
        self.abort(AbortCause.NETWORK_FAILED, self.ranks[0])

    def _on_close(self, rank: int) -> None:
        if not self._has_ended:
            self.segment.note_exit(rank)
            self.abort(AbortCause.RANK_DIED, rank)
            if self._links and not self.segment.is_broken():
                self._links.forwarder.note_leaver(rank)
