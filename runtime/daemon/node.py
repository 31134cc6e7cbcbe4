"""What a daemon does for its node's workers, whoever started them."""

import asyncio
import functools
import logging
import os
from collections.abc import Callable, Sequence

import msgspec

from shoal.runtime import _core
from shoal.runtime._core import AbortCause
from shoal.runtime.commits.messages import (
    Denied,
    Held,
    Newest,
    Obtain,
    Reserve,
    VaultQuestion,
    Written,
)
from shoal.runtime.control import messages
from shoal.runtime.control.beacon import LOOPBACK
from shoal.runtime.control.messages import Bootstrap, Generation, Joined, Notice, Refusal
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.daemon.board import Board
from shoal.runtime.daemon.clients import Client, Listener
from shoal.runtime.daemon.commits import CommitService
from shoal.runtime.daemon.peers import Peers, open_engine
from shoal.runtime.daemon.stalls import StallWatch
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.machine import usable_cores
from shoal.runtime.network.bridge import Bridge, BridgeHooks
from shoal.runtime.network.exchange import EXCHANGE_BYTES
from shoal.runtime.network.messages import Holdup
from shoal.runtime.network.star import HUB

Event = Joined | messages.Stalled | messages.Stage | Notice | messages.Request


class Node:
    """Owns the commits, and each generation's shared memory and bridge.

    `on_event` gets what it cannot decide. Workers are known by the rank that they started with.
    """

    def __init__(self, bootstrap: Bootstrap, on_event: Callable[[Event], None]) -> None:
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._listener = Listener(self._on_question)
        self.commits = CommitService(self._settings, on_event, self._on_courier_failure)
        may_have_peers = bootstrap.nodes > 1 or bootstrap.capacity is not None
        self.peers = Peers(bootstrap, self.commits.store.vault) if may_have_peers else None
        self._members: dict[int, Client] = {}
        self._joining: set[int] = set()
        self._unasked: list[Client] = []
        self._requesters: dict[int, Client] = {}
        self._segment: _core.Segment | None = None
        self._bridge: Bridge | None = None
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
        descriptors = [descriptor]
        if spans_nodes:
            assert self.peers
            assert self.peers.hub
            self.peers.star.connect(node, *self.peers.hub)
            hooks = self._hooks(generation, node)
            self._bridge = Bridge(
                self.peers.star, node, generation, descriptor, fusion_bytes, hooks
            )
            descriptors.append(self._bridge.doorbell)
        for worker, rank in zip(workers or ranks, ranks, strict=True):
            self._joining.discard(worker)
            self._unasked.append(client := self._members[worker])
            client.on_close = functools.partial(self._on_close, self._board, rank)
            if client.closed:
                client.on_close()
            addressed = msgspec.structs.replace(generation, address=self.address, rank=rank)
            client.send(addressed, descriptors)
        os.close(descriptor)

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
        is_live = self._segment and not self._segment.ending()
        return self._bridge.wait_signature() if self._bridge and is_live else None

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        """Returns the rank whose leaving ended the generation first, if one did."""
        if self._segment is None:
            return None
        self._segment.abort(cause, rank)
        self._board.close()
        self.commits.cancel_fetch()
        if self._bridge:
            self._bridge.wake()
        else:
            self.dismissed.set()
        first_cause, culprit = self._segment.ending() or (cause, rank)
        return culprit if first_cause in (AbortCause.RANK_LEFT, AbortCause.RANK_DIED) else None

    async def wait_for_abort(self) -> None:
        assert self._segment
        await asyncio.to_thread(self._segment.wait_for_abort)
        self.abort(AbortCause.DAEMON_LOST)  # The first cause stands. This passes it on.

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
            holdups = [Holdup(*each) for each in self._segment.holdups()] if self._segment else []
            holdups = self._bridge.holdups(holdups) if self._bridge else holdups
            if finding := watch.observe(holdups, self._loop.time()):
                self._on_event(finding)

    def end_generation(self) -> None:
        self.abort(AbortCause.DAEMON_LOST)
        if self._bridge:
            self._bridge.stop()
        self._segment = self._bridge = None
        self._unasked.clear()
        self.dismissed.clear()

    def _hooks(self, generation: Generation, node: int) -> BridgeHooks:
        def on_loop(function: Callable[..., None], *arguments: object) -> None:
            self._loop.call_soon_threadsafe(function, *arguments)

        board, connections = self._board, GlooSockets()
        where = (self.workers_address, generation.number), node, len(generation.table.nodes)
        return BridgeHooks(
            open_engine=functools.partial(open_engine, *where, self.address, connections),
            abort_engine=connections.cut,
            on_post=functools.partial(on_loop, board.put),
            on_abort=functools.partial(on_loop, self._on_bridge_abort, board),
            on_failure=functools.partial(on_loop, self._on_bridge_failure, board),
            on_dismissed=functools.partial(on_loop, self.dismissed.set),
        )

    def _on_bridge_abort(self, board: Board) -> None:
        if board is self._board:
            self.abort(AbortCause.MEMBER_LOST)  # The first cause stands.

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
        if board is self._board:
            self.abort(AbortCause.RANK_DIED, rank)

    def _on_question(self, client: Client, question: messages.Question) -> None:
        match question:
            case Joined(rank) if rank in self._members and self._members[rank].is_connected():
                reason = f"rank {rank} is in the job already; its subprocess cannot call init()"
                client.send(Refusal(rank, reason))
            case Joined(rank):
                self._members[rank] = client
                if rank not in self._joining:
                    self._joining.add(rank)
                    self._on_event(question)
            case messages.Post() | messages.Lookup() if question.generation != self._board.number:
                client.send(Refusal(-1, "the generation has ended"))
            case messages.Post():
                (self._bridge.post if self._bridge else self._board.put)(question)
                client.send(question)
            case messages.Lookup(key):
                self._board.look_up(key, client)
            case Reserve() | Written() | Newest() | Obtain():
                self._ask_vault(client, question)
            case messages.Stage() | Notice():
                self._on_event(question)
                client.send(Held())
            case _:
                self._requesters[question.rank] = client
                self._on_event(question)

    def _ask_vault(self, client: Client, question: VaultQuestion) -> None:
        if isinstance(question, Obtain) and (not self._segment or self._segment.ending()):
            client.send(Denied("PeerLost", "the generation has ended"))
        else:
            courier = self.peers.courier if self.peers else None
            self.commits.ask(client, question, courier, self.address)
