"""The daemon of an elastic job. It does what its ElasticNode decides, and reports on each beat."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from shoal.runtime._core import AbortCause
from shoal.runtime.base.failures import in_background
from shoal.runtime.base.machine import allow_descriptors, free_port
from shoal.runtime.base.ranks import Position
from shoal.runtime.daemon import preemption
from shoal.runtime.daemon.environment import (
    interface_variables,
    torchrun_variables,
    worker_environment,
)
from shoal.runtime.daemon.launched import LaunchedDaemon
from shoal.runtime.daemon.peer_watch import PeerWatch
from shoal.runtime.daemon.services import Event
from shoal.runtime.daemon.step_ledger import StepLedger
from shoal.runtime.membership.elastic_node import ElasticNode
from shoal.runtime.membership.worker_slots import Slot
from shoal.runtime.protocol import control, requests
from shoal.runtime.protocol.control import Bootstrap, Contact, Dismissal, JobResult
from shoal.runtime.protocol.elastic import (
    BEATS,
    UNFINISHED,
    Directive,
    ElasticOrder,
    News,
    Noted,
    Status,
)
from shoal.runtime.protocol.inspection import Fault, Inspect, Recovered
from shoal.runtime.protocol.stdio import Notice, Request
from shoal.runtime.transport import beacon
from shoal.runtime.transport.channel import DaemonChannel
from shoal.runtime.transport.mesh import Endpoint

# After SIGTERM, the share of the grace period for draining. The rest is for the snapshot.
_DRAIN_SHARE = 0.8


class ElasticDaemon(LaunchedDaemon):
    """Its public methods are the node's Hands."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        super().__init__(bootstrap)
        assert self._node.peers
        self._peers = self._node.peers
        self._channel = DaemonChannel[ElasticOrder](ElasticOrder, bootstrap.node)
        place = bootstrap.node, bootstrap.host, bootstrap.capacity or 0
        self._member = ElasticNode(*place, self._settings, self, self._loop.time())
        self._slots = self._member.slots
        self._peer_watch = PeerWatch(self._on_unexplained_failure, self._refresh)
        self._node.on_network_failure = self._on_network_failure
        self._contact: Contact | None = None
        self._sent: Status | None = None
        self._probes: dict[int, asyncio.Task[list[str]]] = {}
        self._news: list[News] = []
        self._news_numbers = itertools.count()
        self._retry: asyncio.TimerHandle | None = None
        self._is_input_closed = False
        # For torch's store, and the attempt during which it was chosen.
        self._free_port = free_port(), 0
        self._ledger = StepLedger(self._node.commits.store)
        self._outcome: asyncio.Future[JobResult] = self._loop.create_future()

    @property
    def is_stopping(self) -> bool:
        return bool(self._stopped_at)

    def provide_for(self, directive: Directive) -> None:
        allow_descriptors(len(directive.slots), directive.job_size)
        self._node.share_cores(len(directive.slots), directive.nearby)
        is_leaving = self._member.is_preempted or directive.leave or not directive.slots
        self._node.commits.store.is_leaving = is_leaving
        if directive.has_peers:
            self._peers.load_engine(lambda: self._loop.call_soon_threadsafe(self._refresh))
        self._probes = {
            node: self._probes.get(node) or self._probe(contact)
            for node, contact in directive.probe.items()
        }

    def take_charge(self, saves: bool) -> None:
        self._ledger.take_charge(saves)

    def start_worker(self, slot: Slot) -> None:
        directive, is_late = self._member.directive, not self._slots.is_together
        attempt = directive.attempt
        if is_late:
            size = max(directive.job_size, slot.label + 1)
            position = Position(slot.label, size, slot.number, len(directive.slots), 0, 1, 0, 1)
        else:
            among_nodes = (attempt.node, attempt.nodes) * 2
            position = Position(
                slot.label, attempt.size, slot.number, attempt.local_size, *among_nodes
            )
        unless_set = {} if is_late else interface_variables(attempt.address or beacon.LOOPBACK)
        if attempt.nodes == 1:  # Other nodes may join later, and NCCL reads this only once.
            unless_set.pop("NCCL_SOCKET_IFNAME", None)
        master = attempt.master_address or beacon.LOOPBACK, attempt.master_port or free_port()
        always = torchrun_variables(master, attempt.run_id, attempt.restarts, attempt.max_restarts)
        always |= {"HOROVOD_ELASTIC": 1, requests.ELASTIC_VARIABLE: "late" if is_late else 1}
        environment = worker_environment(
            self._program, self._bootstrap.host, self._node, position, unless_set, always
        )
        self._node.forget(slot.label)
        self._workers.start(slot.label, self._program.command, environment)

    def end_worker(self, label: int, dismissal: int | None) -> None:
        """Asks it to exit with that status, or with none kills it."""
        if dismissal is not None:
            self._node.reply(label, Dismissal(dismissal))
        self._workers.end(label, 0 if dismissal is None else self._settings.grace_period)

    def terminate_worker(self, label: int) -> None:
        self._workers.terminate(label, self._settings.grace_period)

    def stop_workers(self, signal: int) -> None:
        self._stop_workers(signal)

    def begin_generation(self, generation: control.Generation, index: int) -> None:
        formation, labels = self._member.formation, list(self._member.ranks)
        assert formation.hub
        self._node.address = formation.seats[index].address or beacon.LOOPBACK
        key = formation.hub.public_key  # All nodes have the job's.
        self._peers.endpoints = [
            Endpoint(seat.address, seat.p2p_port, seat.tree_port, key, seat.host)
            for seat in formation.seats
        ]
        self._peer_watch.begin(formation.seats, index)
        current = self._node.form(generation, index, labels)
        current.watch_lives(lambda rank: self._on_death(labels[rank - current.ranks[0]]))

    def end_generation(self) -> None:
        self._ledger.begin_generation()
        self._node.end_generation()

    def ask_to_regroup(self) -> None:
        self._node.ask_to_regroup()

    def abort(self, cause: AbortCause, rank: int = -1) -> int | None:
        return self._node.abort(cause, rank)

    def tell(self, news: Fault | Recovered | Notice) -> None:
        if isinstance(news, Notice):
            self._relay.send(news)
        else:
            self._news.append(News(next(self._news_numbers), news))
            self._channel.send(self._news[-1])

    def quit(self, outcome: JobResult, told_at: float | None = None) -> None:
        if self._outcome.done():
            return
        self._outcome.set_result(outcome)
        self._stopped_at = self._stopped_at or told_at
        self._member.dismiss_all()
        if not self._workers.all_exited.is_set():
            self._stopped_at = self._stopped_at or self._loop.time()

    def _duties(self) -> list[Coroutine[Any, Any, None]]:
        async def until_the_end() -> None:
            await asyncio.shield(self._outcome)

        if self._settings.preemption_notice:
            preemption.watch(self._settings, self._on_preemption_notice, self._relay.send)
        return [self._serve(), self._beat(), until_the_end()]

    async def _serve(self) -> None:
        assert self._bootstrap.credentials
        # Any node may come to write the snapshots, so one that cannot must not take part.
        await asyncio.to_thread(self._node.commits.store.check)
        await self._channel.connect(self._bootstrap.credentials)
        self._contact = await self._peers.open()
        while True:
            self._refresh()
            order = await self._channel.receive()
            if isinstance(order, Inspect):  # It says nothing of this node's lease.
                self._answer_inspection(order, self._channel.send)
            elif isinstance(order, Noted):
                self._news = [each for each in self._news if each.number > order.number]
            else:
                self._member.hear(order, self._loop.time())

    async def _beat(self) -> None:
        while True:
            timeout = self._member.directive.heartbeat_timeout
            await asyncio.sleep(timeout / BEATS)
            is_in_touch = self._member.silence(self._loop.time()) < timeout
            if self._is_input_closed and not is_in_touch:
                self._abandoned.set()
                return
            self._member.beat(self._loop.time(), self._workers.frozen())
            self._peer_watch.observe(self._node.wait_signature(), timeout)
            for news in self._news if is_in_touch else ():
                self._channel.send(news)
            self._sent = None
            self._refresh()

    def _urge_workers(self) -> None:
        self._ledger.note_urging(any(slot.is_training for slot in self._slots.in_phase("member")))
        self._node.ask_to_regroup(is_urgent=True)

    def _probe(self, contact: Contact) -> asyncio.Task[list[str]]:
        task = in_background(beacon.probe(contact))
        task.add_done_callback(lambda _: self._refresh())
        return task

    def _refresh(self) -> None:
        """Starts and dismisses workers as needed, and reports any change."""
        if self._retry:
            self._retry.cancel()
        if (due := self._member.tend(self._loop.time())) is not None:
            self._retry = self._loop.call_at(due, self._refresh)
        for slot in self._slots.in_phase("waiting") if self._slots.is_finishing else ():
            reason = "other ranks have finished, so there is no job to join"
            self._node.reply(slot.label, control.Refusal(slot.label, reason))
        if self._contact and (status := self._status(self._contact)) != self._sent:
            self._sent = status
            self._channel.send(status)

    def _status(self, contact: Contact) -> Status:
        store = self._node.commits.store
        commit, _ = store.checkpoints.newest or (None, None)
        if self._free_port[1] != self._member.attempt.number:
            self._free_port = free_port(), self._member.attempt.number
        return self._member.status(
            contact,
            holds_back=self._peer_watch.is_futile,
            commit=store.newest_name,
            parts=[part.owner for part in commit.parts] if commit else [],
            part_count=commit.part_count if commit else 0,
            saved=store.saved,
            has_engine=self._peers.has_engine,
            reached={node: task.result() for node, task in self._probes.items() if task.done()},
            unreachable=self._peer_watch.unreachable,
            free_port=self._free_port[0],
            node_rank=self._bootstrap.node_rank,
        )

    def _on_event(self, event: Event) -> None:
        match event:
            case control.RegisterWorker(label):
                if not self._member.note_registration(label):
                    return
            case requests.Stage():
                self._slots.note(event, self._member.formation.number)
                self._ledger.note(event)
                if event.name in ("committed", "stopping"):
                    return  # The next heartbeat is soon enough.
            case Recovered():
                self.tell(event)
            case _ if isinstance(event, Request) and self._is_input_closed:
                self._abandoned.set()  # No answer could come.
            case control.Stalled(description):
                self._slots.fatal = JobResult(1, description)
        super()._on_event(event)
        self._refresh()

    def _on_death(self, label: int) -> None:
        if self._member.note_death(label, self._loop.time()):
            self._workers.demote(label)
            self._refresh()

    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None:
        if self._member.note_exit(rank, status, last_words, self._loop.time()) or status:
            self._workers.end_children(rank)
        # Not at once: a worker that cannot be started ends inside `_refresh`.
        self._loop.call_soon(self._refresh)

    def _on_network_failure(self, reason: str) -> None:
        self.tell(Notice(reason, logging.INFO))
        self._slots.is_broken = True
        self._peer_watch.explain(reason, self._member.directive.heartbeat_timeout)
        self._refresh()

    def _on_unexplained_failure(self, reason: str) -> None:
        self.tell(Notice(reason))
        self.tell(Fault(self._bootstrap.host, reason))
        self._slots.note_network_failure(reason)

    def _on_input_closed(self) -> None:
        """If only ssh's connection has broken, the coordinator still answers, and drains this."""
        self._is_input_closed = True
        if self._outcome.done() or not (self._bootstrap.is_remote and self._member.heard_at):
            self._abandoned.set()

    def _on_sigterm(self) -> None:
        now, grace_period = self._loop.time(), self._settings.grace_period
        outcome = JobResult(UNFINISHED, "stopped by SIGTERM before training had finished")
        self._loop.call_later(_DRAIN_SHARE * grace_period, self.quit, outcome, now)
        self._on_preemption_notice("SIGTERM")

    def _on_preemption_notice(self, what: str) -> None:
        if not self._member.is_preempted:
            self._member.is_preempted = True
            self.tell(Notice(f"{self._bootstrap.host} is draining after {what}"))
            self._node.commits.store.is_leaving = True
            self._node.commits.store.hurry()
            self._urge_workers()
            self._refresh()

    def _stop_workers(self, number: int, with_children: bool = True) -> None:
        # Workers that train need their loaders' processes for one more step.
        is_suspension = number == signal.SIGTERM and self._slots.has_trained
        super()._stop_workers(number, with_children and not is_suspension)
        if is_suspension:  # Python runs no signal handler in the middle of a long operation.
            self._urge_workers()
        self._refresh()

    def _say_last_words(self, is_saved: bool) -> None:
        legacy = self._ledger.legacy(self._member.formation.number, is_saved)
        if legacy and self._settings.state_dir:
            self._relay.send(legacy)
        if self._outcome.done():
            self._relay.send(self._outcome.result())
