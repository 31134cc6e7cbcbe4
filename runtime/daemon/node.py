"""What a daemon does for its node's workers, whoever started them."""

import asyncio
import functools
import logging
import os
from collections.abc import Callable, Sequence

import msgspec

from shoal.runtime import _core
from shoal.runtime._core import AbortCause
from shoal.runtime.commits.messages import Denied, Held, Obtain, VaultQuestion
from shoal.runtime.control import messages
from shoal.runtime.control.beacon import LOOPBACK
from shoal.runtime.control.inspection import Inspect, Recovered, Stack, Vitals
from shoal.runtime.control.messages import Bootstrap, Generation, Joined, Notice, Refusal
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.daemon.board import Board
from shoal.runtime.daemon.clients import Client, Listener
from shoal.runtime.daemon.memory import Memory
from shoal.runtime.daemon.peers import Peers, open_engine
from shoal.runtime.daemon.stalls import StallWatch
from shoal.runtime.daemon.vitals import Examiner
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.machine import usable_cores
from shoal.runtime.network.bridge import Bridge, BridgeHooks
from shoal.runtime.network.exchange import EXCHANGE_BYTES
from shoal.runtime.network.messages import Departed, Holdup
from shoal.runtime.network.star import HUB
from shoal.runtime.post.forwarder import Forwarder
from shoal.runtime.post.mesh import Endpoint
from shoal.runtime.tables.messages import ListTables, OpenTable, SettleTables

Event = Joined | messages.Stalled | messages.Stage | Notice | messages.Request | Recovered

_DEPARTURES = (AbortCause.RANK_LEFT, AbortCause.RANK_DIED)


class Node:
    """Owns the commits, the windows' memory, and each generation's segment and connections.

    `on_event` gets what it cannot decide. Workers are known by the rank that they started with.
    """

    def __init__(self, bootstrap: Bootstrap, on_event: Callable[[Event], None]) -> None:
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._listener = Listener(self._on_question)
        self._memory = Memory(self._settings, on_event, self._on_courier_failure)
        self.commits = self._memory.commits
        may_have_peers = bootstrap.nodes > 1 or bootstrap.capacity is not None
        self.peers = Peers(bootstrap, self.commits.store.vault) if may_have_peers else None
        self._members: dict[int, Client] = {}
        self._seated: dict[int, Client] = {}
        self._examiner = Examiner(bootstrap.host)
        self._joining: set[int] = set()
        self._unasked: list[Client] = []
        self._requesters: dict[int, Client] = {}
        self._segment: _core.Segment | None = None
        self._bridge: Bridge | None = None
        self._forwarder: Forwarder | None = None
        self._table = RankTable(())
        self._ranks: Sequence[int] = ()
        self._board = Board(0)
        self.workers_address = self._listener.address
        self.address = LOOPBACK
        # This node's share of the machine.
        self.cores = self._machine_cores = usable_cores()
        # Set once the generation has ended and no other node needs this one for it.
        self.dismissed = asyncio.Event()
        self.on_network_failure: Callable[[str], None]
        self.on_network_failure = lambda reason: on_event(Notice(reason, logging.ERROR))

    async def register(self) -> messages.Register:
        contact = await self.peers.open() if self.peers else None
        return messages.Register(contact, self.workers_address)

    async def prepare(self, prepare: messages.Prepare) -> list[list[str]]:
        self.end_generation()
        self._members.clear()
        self._joining.clear()
        return await self.peers.probe(prepare.contacts) if self.peers else []

    def start(self, table: RankTable, addresses: list[str]) -> None:
        """For a job of fixed size."""
        node = self._bootstrap.node
        self.address = addresses[node]
        self.commits.store.take_charge(saves=node == HUB)
        if self.peers:
            self.peers.hub = self.peers.contacts[HUB], addresses[HUB]
            self.peers.endpoints = [
                Endpoint(address, contact.post_port, contact.public_key)
                for address, contact in zip(addresses, self.peers.contacts, strict=True)
            ]
            self.peers.load_engine()
            nearby = sum(len(table.nodes[other]) for other in self.peers.neighbours())
            self.share_cores(len(table.nodes[node]), nearby)

    def share_cores(self, own_ranks: int, ranks_on_machine: int) -> None:
        self.cores = self._machine_cores * own_ranks // max(1, own_ranks, ranks_on_machine)

    def form(self, generation: Generation, node: int, workers: Sequence[int] = ()) -> None:
        """`workers` are in the order of their new ranks. Leave them out if those are the same."""
        self.end_generation()
        ranks, spans_nodes = generation.table.nodes[node], len(generation.table.nodes) > 1
        fusion_bytes = self._settings.fusion_bytes
        descriptor = _core.create_segment(
            ranks, generation.table.size, self.cores, fusion_bytes, EXCHANGE_BYTES * spans_nodes
        )
        self._segment, self._board = _core.Segment(descriptor), Board(generation.number)
        self._table, self._ranks = generation.table, ranks
        self._memory.sweep()
        descriptors = [descriptor]
        if spans_nodes:
            descriptors += self._connect(generation, node, descriptor)
        for worker, rank in zip(workers or ranks, ranks, strict=True):
            self._joining.discard(worker)
            self._unasked.append(client := self._members[worker])
            self._seated[rank] = client
            client.on_close = functools.partial(self._on_close, self._board, rank)
            if client.closed:
                client.on_close()
            addressed = msgspec.structs.replace(generation, address=self.address, rank=rank)
            client.send(addressed, descriptors)
        os.close(descriptor)

    def _connect(self, generation: Generation, node: int, segment: int) -> list[int]:
        """Starts the threads that work with other nodes, and returns their doorbells."""
        peers, hooks = self.peers, self._hooks(generation, node)
        assert peers
        assert peers.hub
        peers.star.connect(node, *peers.hub)
        peers.mesh.begin(peers.endpoints)
        bridge = Bridge(peers.star, node, generation, segment, self._settings.fusion_bytes, hooks)
        on_failure = functools.partial(self._on_loop, self._on_post_failure, self._board)
        self._bridge, self._forwarder = (
            bridge,
            Forwarder(
                peers.mesh,
                node,
                generation,
                segment,
                self._memory.commons,
                self._memory.shelf,
                bridge.post,
                on_failure,
            ),
        )
        return [bridge.doorbell.descriptor, self._forwarder.doorbell.descriptor]

    def ask_to_regroup(self) -> None:
        while self._unasked:
            self._unasked.pop().send(messages.Regroup())

    def reply(self, worker: int, reply: Refusal | messages.Dismissal | messages.Answer) -> None:
        if isinstance(reply, messages.Answer):
            client = self._requesters.pop(worker, None)
        else:
            client = self.forget(worker)
        if client:
            client.send(reply)

    def forget(self, worker: int) -> Client | None:
        self._joining.discard(worker)
        return self._members.pop(worker, None)

    def wait_signature(self) -> tuple[int, bytes] | None:
        if not (self._segment and self._bridge and self._forwarder) or self._segment.ending():
            return None
        return self._bridge.wait_signature() or self._forwarder.wait_signature()

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        """Returns the rank whose leaving ended the generation first, if one did."""
        if self._segment is None:
            return None
        self._segment.abort(cause, rank)
        if cause not in _DEPARTURES:
            self._segment.break_off()
        self._pass_abort_on()
        first_cause, culprit = self._segment.ending() or (cause, rank)
        return culprit if first_cause in _DEPARTURES else None

    async def wait_for_abort(self) -> None:
        assert self._segment
        await asyncio.to_thread(self._segment.wait_for_abort)
        self._pass_abort_on()

    def is_post_needed(self) -> bool:
        """Whether ranks that are still at work, after others have left, may need this daemon."""
        segment = self._segment
        if not segment or segment.is_broken():
            return False
        own = self._ranks if segment.is_post_used() else ()
        has_unread = self._forwarder and self._forwarder.wait_signature()
        users = range(self._table.size) if self._memory.commons.size or has_unread else own
        return not all(map(segment.has_left, users))

    def close(self) -> None:
        self.end_generation()
        if self.peers:
            self.peers.close()

    async def watch_for_stalls(self) -> None:
        watch, board = StallWatch(self._settings), self._board
        if not watch.interval:
            await asyncio.Event().wait()
        while watch.interval:
            await asyncio.sleep(watch.interval)
            if self._board is not board:
                watch, board = StallWatch(self._settings), self._board
            if finding := watch.observe(self._holdups(), self._loop.time()):
                self._on_event(finding)

    async def examine(self, order: Inspect) -> Vitals:
        counters = self._segment.counters() if self._segment else []
        holdups = self._holdups() if order.with_waits else []
        return await self._examiner.examine(
            order, self._board.number, self._seated, counters, holdups
        )

    def end_generation(self) -> None:
        self.abort(AbortCause.DAEMON_LOST)
        if self._forwarder:
            self._forwarder.stop()
        if self._bridge:
            self._bridge.stop()
        self._segment = self._bridge = self._forwarder = None
        self._unasked.clear()
        self._seated = {}
        self.dismissed.clear()

    def _holdups(self) -> list[Holdup]:
        if not self._segment:
            return []
        holdups = [Holdup(*each) for each in self._segment.holdups()]
        holdups = self._bridge.holdups(holdups) if self._bridge else holdups
        return holdups + [Holdup(*each) for each in self._segment.noticed_waits()]

    def _on_loop(self, function: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(function, *arguments)

    def _hooks(self, generation: Generation, node: int) -> BridgeHooks:
        board, connections = self._board, GlooSockets()
        where = (self.workers_address, generation.number), node, len(generation.table.nodes)
        return BridgeHooks(
            open_engine=functools.partial(open_engine, *where, self.address, connections),
            abort_engine=connections.cut,
            on_post=functools.partial(self._on_loop, board.put),
            on_departure=functools.partial(self._on_loop, self._on_departure, board),
            on_abort=functools.partial(self._on_loop, self._on_bridge_abort, board),
            on_failure=functools.partial(self._on_loop, self._on_bridge_failure, board),
            on_dismissed=functools.partial(self._on_loop, self.dismissed.set),
        )

    def _pass_abort_on(self) -> None:
        self._board.close()
        self.commits.cancel_fetch()
        if self._bridge:
            self._bridge.wake()
        else:
            self.dismissed.set()

    def _on_bridge_abort(self, board: Board) -> None:
        if board is self._board and self._segment:
            self._pass_abort_on()

    def _on_departure(self, board: Board, departed: Departed) -> None:
        if board is self._board and self._forwarder:
            self._forwarder.note_departure(departed)

    def _on_post_failure(self, board: Board, error: Exception) -> None:
        if board is self._board and self._segment:
            self._on_bridge_failure(board, f"{type(error).__name__}: {error}")
            self.abort(AbortCause.NETWORK_FAILED, self._ranks[0])

    def _on_bridge_failure(self, board: Board, reason: str) -> None:
        if board is self._board:
            host = self._bootstrap.host
            self.on_network_failure(f"{host} lost its connection to the other nodes: {reason}")

    def _on_courier_failure(self, reason: str) -> None:
        self.abort(AbortCause.MEMBER_LOST)
        self._on_bridge_failure(self._board, reason)

    def _on_close(self, board: Board, rank: int) -> None:
        # The board tells this generation from a later one. A rank that left in good order has given
        # its own cause already.
        if board is self._board and self._segment:
            self._segment.note_departure(rank)
            self.abort(AbortCause.RANK_DIED, rank)
            if self._forwarder and not self._segment.is_broken():
                self._forwarder.note_leaver(rank)

    def _on_question(self, client: Client, question: messages.Question) -> None:
        match question:
            case Joined():
                self._note_joined(client, question)
            case Stack(text):
                self._examiner.note_stack(client, text)
            case messages.Post() | messages.Lookup() if question.generation != self._board.number:
                client.send(Refusal(-1, "the generation has ended"))
            case messages.Post():
                (self._bridge.post if self._bridge else self._board.put)(question)
                client.send(question)
            case messages.Lookup(key):
                self._board.look_up(key, client)
            case _ if isinstance(question, VaultQuestion | SettleTables):
                self._ask_vault(client, question)
            case messages.Allocate() | OpenTable() | ListTables():
                self._memory.answer(client, question)
            case messages.Stage() | Notice() | Recovered():
                self._on_event(question)
                client.send(Held())
            case _:
                self._requesters[question.rank] = client
                self._on_event(question)

    def _note_joined(self, client: Client, joined: Joined) -> None:
        rank = joined.rank
        if rank in self._members and self._members[rank].is_connected():
            reason = f"rank {rank} is in the job already; its subprocess cannot call init()"
            client.send(Refusal(rank, reason))
            return
        self._members[rank] = client
        if rank not in self._joining:
            self._joining.add(rank)
            self._on_event(joined)

    def _ask_vault(self, client: Client, question: VaultQuestion | SettleTables) -> None:
        if isinstance(question, Obtain) and (not self._segment or self._segment.ending()):
            client.send(Denied("PeerLost", "the generation has ended"))
        else:
            courier = self.peers.courier if self.peers else None
            self.commits.ask(client, question, courier, self.address)
