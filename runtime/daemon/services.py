"""What a daemon does for its node's workers, whoever started them."""

import asyncio
import logging
from collections.abc import Callable, Sequence

import msgspec

from shoal.runtime._core import AbortCause
from shoal.runtime.base.machine import usable_cores
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.daemon.clients import Client, Listener
from shoal.runtime.daemon.generation import NodeGeneration
from shoal.runtime.daemon.memory import Memory
from shoal.runtime.daemon.peers import Peers
from shoal.runtime.daemon.vitals import Examiner
from shoal.runtime.membership.stalls import StallWatch
from shoal.runtime.protocol import control, requests, stdio
from shoal.runtime.protocol.commits import CommitRequest, Denied, Held, Obtain
from shoal.runtime.protocol.control import Bootstrap, Generation, Refusal, RegisterWorker
from shoal.runtime.protocol.inspection import Delay, Inspect, Recovered, Share, Stack, Vitals
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.protocol.tables import ListTables, OpenTable, SettleTables
from shoal.runtime.transport.beacon import LOOPBACK
from shoal.runtime.transport.mesh import Endpoint
from shoal.runtime.transport.tree import HUB

Event = RegisterWorker | control.Stalled | requests.Stage | Notice | stdio.Request | Recovered


class NodeServices:
    """Answers the workers, and owns what outlasts a generation.

    `on_event` gets what it cannot decide. Workers are known by the rank that they started with.
    """

    def __init__(self, bootstrap: Bootstrap, on_event: Callable[[Event], None]) -> None:
        self._bootstrap = bootstrap
        self._settings = bootstrap.settings
        self._on_event = on_event
        self._loop = asyncio.get_running_loop()
        self._listener = Listener(self._on_request)
        self._memory = Memory(self._settings, on_event, self._on_transfer_failure)
        self.commits = self._memory.commits
        may_have_peers = bootstrap.nodes > 1 or bootstrap.capacity is not None
        self.peers = Peers(bootstrap, self.commits.store.checkpoints) if may_have_peers else None
        self._members: dict[int, Client] = {}
        self._examiner = Examiner(bootstrap.host)
        self._joining: set[int] = set()
        self._requesters: dict[int, Client] = {}
        self._generation: NodeGeneration | None = None
        self._last_number = 0
        self.workers_address = self._listener.address
        self.address = LOOPBACK
        # This node's share of the machine.
        self.cores = self._machine_cores = usable_cores()
        self.on_network_failure: Callable[[str], None]
        self.on_network_failure = lambda reason: on_event(Notice(reason, logging.ERROR))

    async def register(self) -> control.RegisterDaemon:
        contact = await self.peers.open() if self.peers else None
        return control.RegisterDaemon(contact, self.workers_address)

    async def prepare(self, prepare: control.Prepare) -> list[list[str]]:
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
            self.peers.endpoints = [
                Endpoint(address, contact.p2p_port, contact.port, contact.public_key, contact.host)
                for address, contact in zip(addresses, self.peers.contacts, strict=True)
            ]
            self.peers.load_engine()
            nearby = sum(len(table.nodes[other]) for other in self.peers.neighbours())
            self.share_cores(len(table.nodes[node]), nearby)

    def share_cores(self, own_ranks: int, ranks_on_machine: int) -> None:
        self.cores = self._machine_cores * own_ranks // max(1, own_ranks, ranks_on_machine)

    def form(
        self, generation: Generation, node: int, workers: Sequence[int] = ()
    ) -> NodeGeneration:
        """`workers` are in the order of their new ranks. Leave them out if those are the same."""
        self.end_generation()
        self._memory.sweep()
        self._last_number = generation.number
        self._generation = current = NodeGeneration(
            msgspec.structs.replace(generation, address=self.address),
            node,
            self.cores,
            self._settings.fusion_bytes,
            self._memory,
            self._on_network_failure,
            self.note_silence,
        )
        if len(generation.table.nodes) > 1:
            assert self.peers
            current.connect(self.peers, self.workers_address)
        self._joining.difference_update(workers or current.ranks)
        current.seat([self._members[worker] for worker in workers or current.ranks])
        return current

    def ask_to_regroup(self, is_urgent: bool = False) -> None:
        if self._generation:
            self._generation.ask_to_regroup(control.Regroup(is_urgent))

    def reply(self, worker: int, reply: Refusal | control.Dismissal | stdio.Answer) -> None:
        if isinstance(reply, stdio.Answer):
            client = self._requesters.pop(worker, None)
        else:
            client = self.forget(worker)
        if client:
            client.send(reply)

    def forget(self, worker: int) -> Client | None:
        self._joining.discard(worker)
        return self._members.pop(worker, None)

    def wait_signature(self) -> tuple[int, bytes] | None:
        return self._generation.wait_signature() if self._generation else None

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        return self._generation.abort(cause, rank) if self._generation else None

    def close(self) -> None:
        self.end_generation()
        if self.peers:
            self.peers.close()

    async def watch_for_stalls(self) -> None:
        watch, number = StallWatch(self._settings), self._last_number
        while True:
            await (asyncio.sleep(watch.interval) if watch.interval else asyncio.Event().wait())
            if self._generation and self._generation.number != number:
                watch, number = StallWatch(self._settings), self._generation.number
            stalls = self._generation.stalls() if self._generation else []
            if finding := watch.observe(stalls, self._loop.time()):
                self._on_event(finding)

    async def examine(self, order: Inspect) -> Vitals:
        current = self._generation
        seated, counters = (current.seated, current.segment.counters()) if current else ({}, [])
        stalls = current.stalls() if current and order.with_waits else []
        has_ended = bool(current and current.segment.ending())
        return await self._examiner.examine(
            order, self._last_number, seated, counters, stalls, has_ended, self._requesters.values()
        )

    def end_generation(self) -> None:
        if self._generation:
            self._generation.end()
            self._generation = None

    def note_silence(self, peer: str, seconds: float) -> None:
        """An elastic job's coordinator sees to that."""
        if self._bootstrap.capacity is None:
            text = f"{self._bootstrap.host} has had no answer from {peer} for {seconds:.0f} s"
            self._on_event(Notice(f"{text}, and goes on trying"))

    def _on_network_failure(self, peer: str, reason: str) -> None:
        self.on_network_failure(f"{self._bootstrap.host} lost its connection to {peer}: {reason}")

    def _on_transfer_failure(self, reason: str) -> None:
        self.abort(AbortCause.MEMBER_LOST)
        self._on_network_failure("the node that has the state", reason)

    def _on_request(self, client: Client, request: requests.WorkerRequest) -> None:
        match request:
            case RegisterWorker():
                self._register_worker(client, request)
            case Stack(text):
                self._examiner.note_stack(client, text)
            case Share(fraction):
                self._examiner.note_share(client, fraction)
            case Delay():
                self._examiner.note_delay(client, request)
                client.send(Held())
            case requests.Set() | requests.Lookup() | requests.EngineFailed():
                self._serve_engine(client, request)
            case _ if isinstance(request, CommitRequest | SettleTables):
                self._ask_checkpoints(client, request)
            case requests.Allocate() | OpenTable() | ListTables():
                self._memory.answer(client, request)
            case requests.Announcement(recovered, text):
                self._on_event(recovered)
                self._on_event(Notice(text))
            case requests.Stage() | Notice():
                self._on_event(request)
                client.send(Held())
            case _:
                self._requesters[request.rank] = client
                self._on_event(request)

    def _serve_engine(
        self, client: Client, request: requests.Set | requests.Lookup | requests.EngineFailed
    ) -> None:
        if not self._generation or request.generation != self._generation.number:
            if not isinstance(request, requests.EngineFailed):
                client.send(Refusal(-1, "the generation has ended"))
        elif isinstance(request, requests.EngineFailed):
            self._generation.note_engine_failure(request)
        elif isinstance(request, requests.Set):
            self._generation.share(request)
            client.send(request)
        else:
            self._generation.key_values.look_up(request.key, client)

    def _register_worker(self, client: Client, registration: RegisterWorker) -> None:
        rank = registration.rank
        if rank in self._members and self._members[rank].is_connected():
            reason = f"rank {rank} is in the job already; its subprocess cannot call init()"
            client.send(Refusal(rank, reason))
            return
        self._members[rank], client.dump_file = client, registration.dump_file
        if rank not in self._joining:
            self._joining.add(rank)
            self._on_event(registration)

    def _ask_checkpoints(self, client: Client, request: CommitRequest | SettleTables) -> None:
        if isinstance(request, Obtain) and (
            not self._generation or self._generation.segment.ending()
        ):
            client.send(Denied("PeerLost", "the generation has ended"))
        else:
            state_transfer = self.peers.state_transfer if self.peers else None
            self.commits.ask(client, request, state_transfer, self.address)
