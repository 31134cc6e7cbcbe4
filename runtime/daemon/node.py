"""What a daemon does for its node's workers, whoever started them."""

import asyncio
import functools
import logging
import os
from collections.abc import Callable

import msgspec

from shoal.runtime import _core
from shoal.runtime._core import AbortCause
from shoal.runtime.control import messages
from shoal.runtime.control.beacon import LOOPBACK
from shoal.runtime.control.messages import Bootstrap, Generation, Joined, Notice, Refusal
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.daemon.board import Board
from shoal.runtime.daemon.clients import Client, Listener
from shoal.runtime.daemon.peers import Peers
from shoal.runtime.daemon.stalls import StallWatch
from shoal.runtime.machine import usable_cores
from shoal.runtime.network.bridge import Bridge, BridgeHooks
from shoal.runtime.network.exchange import EXCHANGE_BYTES
from shoal.runtime.network.messages import Holdup

Event = Joined | messages.Stalled | Notice | messages.Request


class Node:
    """Owns each generation's shared memory and bridge. `on_event` gets what it cannot decide."""

    def __init__(self, bootstrap: Bootstrap, on_event: Callable[[Event], None]) -> None:
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._listener = Listener(self._on_question)
        self._peers = Peers(bootstrap) if bootstrap.nodes > 1 else None
        self._members: dict[int, Client] = {}
        self._joining: set[int] = set()
        self._requesters: dict[int, Client] = {}
        self._segment: _core.Segment | None = None
        self._bridge: Bridge | None = None
        self._board = Board()
        self.workers_address = self._listener.address
        self.address = LOOPBACK
        # This node's share of the machine.
        self.cores = usable_cores()
        # Set once the generation has ended and no other node needs this one for it.
        self.dismissed = asyncio.Event()

    async def register(self) -> messages.Register:
        contact = await self._peers.open() if self._peers else None
        return messages.Register(contact, self.workers_address)

    async def prepare(self, prepare: messages.Prepare) -> list[list[str]]:
        self._end_generation()
        self._members.clear()
        self._joining.clear()
        return await self._peers.probe(prepare.contacts) if self._peers else []

    def start(self, table: RankTable, addresses: list[str]) -> None:
        self.address = addresses[self._bootstrap.node]
        if self._peers:
            self._peers.connect(addresses)
            nearby = sum(len(table.nodes[node]) for node in self._peers.neighbours())
            self.cores = usable_cores() * len(table.nodes[self._bootstrap.node]) // nearby

    def form(self, generation: Generation) -> None:
        self._end_generation()
        ranks = generation.table.nodes[self._bootstrap.node]
        fusion_bytes = self._settings.fusion_bytes
        descriptor = _core.create_segment(
            ranks,
            generation.table.size,
            self.cores,
            fusion_bytes,
            EXCHANGE_BYTES if self._peers else 0,
        )
        self._segment, self._board = _core.Segment(descriptor), Board()
        self._joining.clear()
        descriptors = [descriptor]
        if self._peers:
            node, hooks = self._bootstrap.node, self._hooks(self._peers, self._board)
            self._bridge = Bridge(
                self._peers.star, node, generation, descriptor, fusion_bytes, hooks
            )
            descriptors.append(self._bridge.doorbell)
        for rank in ranks:
            client = self._members[rank]
            client.on_close = functools.partial(self._on_close, self._board, rank)
            if client.closed:
                client.on_close()
            client.send(msgspec.structs.replace(generation, address=self.address), descriptors)
        os.close(descriptor)

    def reply(self, reply: Refusal | messages.Answer) -> None:
        if isinstance(reply, Refusal):
            self._joining.discard(reply.rank)
        clients = self._members if isinstance(reply, Refusal) else self._requesters
        if client := clients.pop(reply.rank, None):
            client.send(reply)

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        """Returns the rank whose leaving ended the generation first, if one did."""
        if self._segment is None:
            return None
        self._segment.abort(cause, rank)
        self._board.close()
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
        self._end_generation()
        if self._peers:
            self._peers.star.close()

    async def watch_for_stalls(self) -> None:
        watch, board = StallWatch(self._settings), self._board
        while watch.interval:
            await asyncio.sleep(watch.interval)
            if self._board is not board:
                watch, board = StallWatch(self._settings), self._board
            holdups = [Holdup(*each) for each in self._segment.holdups()] if self._segment else []
            holdups = self._bridge.holdups(holdups) if self._bridge else holdups
            if finding := watch.observe(holdups, self._loop.time()):
                self._on_event(finding)

    def _hooks(self, peers: Peers, board: Board) -> BridgeHooks:
        def on_loop(function: Callable[..., None], *arguments: object) -> None:
            self._loop.call_soon_threadsafe(function, *arguments)

        def on_failure(reason: str) -> None:
            text = f"{self._bootstrap.host} lost its connection to the other nodes: {reason}"
            on_loop(self._on_event, Notice(text, logging.ERROR))

        return BridgeHooks(
            open_engine=functools.partial(peers.open_engine, self.workers_address, self.address),
            on_post=functools.partial(on_loop, board.put),
            on_failure=on_failure,
            on_dismissed=functools.partial(on_loop, self.dismissed.set),
        )

    def _end_generation(self) -> None:
        self.abort(AbortCause.DAEMON_LOST)
        if self._bridge:
            self._bridge.stop()
        self._segment = self._bridge = None
        self.dismissed.clear()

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
            case messages.Post():
                (self._bridge.post if self._bridge else self._board.put)(question)
                client.send(question)
            case messages.Lookup(key):
                self._board.look_up(key, client)
            case _:
                self._requesters[question.rank] = client
                self._on_event(question)
