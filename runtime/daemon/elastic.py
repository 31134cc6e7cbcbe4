"""The daemon of an elastic job. It keeps its slots filled, and reports on every heartbeat."""

import asyncio
import itertools
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from shoal.runtime._core import AbortCause
from shoal.runtime.base.failures import in_background
from shoal.runtime.base.machine import allow_descriptors
from shoal.runtime.base.ranks import Position, RankTable
from shoal.runtime.daemon import preemption
from shoal.runtime.daemon.environment import worker_environment
from shoal.runtime.daemon.launched import LaunchedDaemon
from shoal.runtime.daemon.peer_watch import PeerWatch
from shoal.runtime.daemon.services import Event
from shoal.runtime.daemon.step_ledger import StepLedger
from shoal.runtime.membership.worker_slots import Slot, WorkerSlots
from shoal.runtime.protocol import control, requests
from shoal.runtime.protocol.control import Bootstrap, Contact, Dismissal, JobResult
from shoal.runtime.protocol.elastic import (
    BEATS,
    UNFINISHED,
    Directive,
    ElasticOrder,
    Formation,
    News,
    Noted,
    Release,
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
    def __init__(self, bootstrap: Bootstrap) -> None:
        super().__init__(bootstrap)
        assert self._node.peers
        self._peers = self._node.peers
        self._channel = DaemonChannel[ElasticOrder](ElasticOrder, bootstrap.node)
        self._worker_slots = WorkerSlots(bootstrap.host)
        self._peer_watch = PeerWatch(self._on_unexplained_failure)
        self._node.on_network_failure = self._on_network_failure
        self._directive = Directive(self._settings.heartbeat_timeout, lease=None)
        self._heard_at: float | None = None
        self._formation = Formation(0, [])
        # The rank of each member here, by its label.
        self._ranks: dict[int, int] = {}
        # When each worker died whose process has not gone yet.
        self._deaths: dict[int, float] = {}
        self._address = ""
        self._contact: Contact | None = None
        self._sent: Status | None = None
        self._probes: dict[int, asyncio.Task[list[str]]] = {}
        self._frozen_beats: dict[int, int] = {}
        self._news: list[News] = []
        self._news_numbers = itertools.count()
        self._retry: asyncio.TimerHandle | None = None
        self._is_preempted = self._is_input_closed = False
        self._ledger = StepLedger(self._node.commits.store)
        self._outcome: asyncio.Future[JobResult] = self._loop.create_future()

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
                continue
            if isinstance(order, Noted):
                self._news = [each for each in self._news if each.number > order.number]
                continue
            self._heard_at = self._loop.time()
            match order:
                case Directive():
                    self._obey(order)
                case Formation() if order.number > self._formation.number:
                    self._form(order)
                case Release(outcome):
                    if outcome.is_eviction:
                        self._ledger.take_charge(saves=False)
                    self._quit(outcome)

    async def _beat(self) -> None:
        born, warned_at = self._loop.time(), 0.0
        while True:
            timeout = self._directive.heartbeat_timeout
            await asyncio.sleep(timeout / BEATS)
            now = self._loop.time()
            silence = now - (self._heard_at or born)
            problem = f"no word from the coordinator for {silence:.0f} s"
            problem += "" if self._heard_at else "; check its address and the key file"
            if self._is_input_closed and silence >= timeout:
                self._abandoned.set()
            elif self._must_quit(silence):
                self._quit(JobResult(UNFINISHED if self._heard_at else 1, problem))
            elif silence >= timeout and now - warned_at >= 12 * timeout:
                warned_at = now
                self._relay.send(Notice(f"{self._bootstrap.host}: {problem}"))
            self._keep_lease(silence)
            self._kill_frozen_workers()
            self._peer_watch.observe(self._node.wait_signature(), timeout)
            for news in self._news if silence < timeout else ():
                self._channel.send(news)
            self._sent = None
            self._refresh()

    def _must_quit(self, silence: float) -> bool:
        directive, patience = self._directive, self._settings.elastic_timeout
        # With no coordinator to arrange a handover, a drain is over after the commit.
        if (
            self._is_preempted
            and self._settings.state_dir
            and not self._worker_slots.in_phase("member")
        ):
            return silence >= directive.heartbeat_timeout
        if not self._heard_at:
            return silence >= patience
        if directive.lease is None:
            return False
        return silence >= max(directive.lease, patience if directive.may_pause else 0)

    def _keep_lease(self, silence: float) -> None:
        """Once it has run out, other nodes may resume from the snapshot, and write their own."""
        lease = self._directive.lease
        if lease is not None and silence >= lease:
            self._node.abort(AbortCause.MEMBER_LOST)
            self._worker_slots.is_broken |= bool(self._worker_slots.in_phase("member"))
            if silence >= lease + self._directive.heartbeat_timeout:
                self._ledger.take_charge(saves=False)

    def _urge_workers(self) -> None:
        self._ledger.awaits_word = any(
            slot.is_training for slot in self._worker_slots.in_phase("member")
        )
        self._node.ask_to_regroup(is_urgent=True)

    def _tell(self, sighting: Fault | Recovered) -> None:
        self._news.append(News(next(self._news_numbers), sighting))
        self._channel.send(self._news[-1])

    def _obey(self, directive: Directive) -> None:
        earlier, self._directive = self._directive, directive
        self._worker_slots.want(directive.slots)
        self._worker_slots.is_finishing = directive.is_finishing
        allow_descriptors(len(directive.slots), directive.job_size)
        self._node.share_cores(len(directive.slots), directive.nearby)
        is_leaving = self._is_preempted or directive.leave or not directive.slots
        self._node.commits.store.is_leaving = is_leaving
        if directive.saves:
            self._ledger.take_charge(saves=True)
        if directive.has_peers:
            self._peers.load_engine(lambda: self._loop.call_soon_threadsafe(self._refresh))
        self._probes = {
            node: self._probes.get(node) or self._probe(contact)
            for node, contact in directive.probe.items()
        }
        if directive.abort == self._formation.number:
            self._node.abort(AbortCause.MEMBER_LOST)
        if directive.regroup == self._formation.number:
            self._node.ask_to_regroup()
        if directive.stop and directive.stop != earlier.stop:
            self._stop_workers(directive.stop)

    def _probe(self, contact: Contact) -> asyncio.Task[list[str]]:
        task = in_background(beacon.probe(contact))
        task.add_done_callback(lambda _: self._refresh())
        return task

    def _form(self, formation: Formation) -> None:
        own = self._bootstrap.node
        self._formation, self._ranks = formation, {}
        self._ledger.begin_generation()
        index = next((i for i, seat in enumerate(formation.seats) if seat.node == own), None)
        self._node.end_generation()
        if own in formation.members and index is None:
            self._worker_slots.is_broken = True
            return
        seated, stale = self._worker_slots.seat(
            [] if index is None else formation.seats[index].slots
        )
        for slot in stale:
            self._dismiss(slot)
        self._ledger.take_charge(saves=index == 0)
        if index is None or not seated:
            return
        assert formation.hub
        table = RankTable.filling([len(seat.slots) for seat in formation.seats])
        labels = [slot.label for slot in seated]
        self._ranks = dict(zip(labels, table.nodes[index], strict=True))
        self._address = formation.seats[index].address
        self._node.address = self._address or beacon.LOOPBACK
        self._peers.hub = formation.hub, formation.seats[0].address
        key = formation.hub.public_key  # All nodes have the job's.
        self._peers.endpoints = [
            Endpoint(seat.address, seat.p2p_port, key, seat.host) for seat in formation.seats
        ]
        self._peer_watch.begin(formation.seats, index)
        generation = control.Generation(
            formation.number, table, cause=formation.cause, drained=formation.drained
        )
        current = self._node.form(generation, index, labels)
        current.watch_lives(lambda rank: self._on_death(labels[rank - table.nodes[index][0]]))

    def _refresh(self) -> None:
        """Starts and dismisses workers as needed, and reports any change."""
        worker_slots = self._worker_slots
        for slot in (
            worker_slots.in_phase("waiting") if self._stopped_at else worker_slots.surplus()
        ):
            self._dismiss(slot)
        for slot in worker_slots.in_phase("waiting") if worker_slots.is_finishing else ():
            reason = "other ranks have finished, so there is no job to join"
            self._node.reply(slot.label, control.Refusal(slot.label, reason))
        if self._retry:
            self._retry.cancel()
        if not self._stopped_at and not self._outcome.done():
            for slot in worker_slots.fill(self._loop.time()):
                self._start_worker(slot)
            if (due := worker_slots.next_retry) is not None:
                self._retry = self._loop.call_at(due, self._refresh)
        if self._contact and (status := self._status(self._contact)) != self._sent:
            self._sent = status
            self._channel.send(status)

    def _status(self, contact: Contact) -> Status:
        worker_slots, directive, store = (
            self._worker_slots,
            self._directive,
            self._node.commits.store,
        )
        commit, _ = store.checkpoints.newest or (None, None)
        return Status(
            host=self._bootstrap.host,
            capacity=self._bootstrap.capacity or 0,
            contact=contact,
            workers=worker_slots.report(),
            generation=self._formation.number,
            members=self._formation.members if directive.wants_members else [],
            is_broken=worker_slots.is_broken,
            address=self._address,
            commit=store.newest_name,
            parts=[part.owner for part in commit.parts] if commit else [],
            part_count=commit.part_count if commit else 0,
            saved=store.saved,
            has_state_dir=bool(self._settings.state_dir),
            has_engine=self._peers.has_engine,
            is_training=worker_slots.has_trained,
            is_leaving=self._is_preempted or directive.leave,
            is_preempted=self._is_preempted,
            has_short_lease=directive.has_short_lease,
            reached={node: task.result() for node, task in self._probes.items() if task.done()},
            unreachable=self._peer_watch.unreachable,
            failure=worker_slots.failure,
            start_failure=worker_slots.start_failure,
            fatal=worker_slots.fatal,
        )

    def _start_worker(self, slot: Slot) -> None:
        size = max(self._directive.job_size, slot.label + 1)
        position = Position(slot.label, size, slot.number, len(self._directive.slots), 0, 1, 0, 1)
        is_late = self._directive.is_training
        always = {"HOROVOD_ELASTIC": 1, requests.ELASTIC_VARIABLE: "late" if is_late else 1}
        environment = worker_environment(
            self._program, self._bootstrap.host, self._node, position, {}, always
        )
        self._node.forget(slot.label)
        self._workers.start(slot.label, self._program.command, environment)

    def _dismiss(self, slot: Slot) -> None:
        was, slot.phase = slot.phase, "exiting"
        if was == "waiting":
            self._node.reply(slot.label, Dismissal(UNFINISHED if self._stopped_at else 0))
        self._workers.end(slot.label, self._settings.grace_period if was == "waiting" else 0)

    def _kill_frozen_workers(self) -> None:
        """Counts beats and not seconds, since this process may have been frozen with them."""
        frozen = self._workers.frozen()
        is_everyone = len(frozen) >= self._directive.job_size
        self._frozen_beats = {
            label: self._frozen_beats.get(label, 0) + 1 for label in frozen if not is_everyone
        }
        for label, beats in self._frozen_beats.items():
            if beats == BEATS:
                self._relay.send(Notice(f"worker {label} is stopped and holds up the job"))
                self._workers.end(label, 0)

    def _on_event(self, event: Event) -> None:
        match event:
            case control.RegisterWorker(label) if slot := self._worker_slots.find(label):
                was_member = slot.phase == "member"
                slot.phase = "exiting" if slot.phase == "exiting" else "waiting"
                if was_member and self._worker_slots.in_phase("member"):
                    return  # Nothing can be decided before the last has left.
            case requests.Stage():
                self._worker_slots.note(event, self._formation.number)
                self._ledger.note(event)
                if event.name in ("committed", "stopping"):
                    return  # The next heartbeat is soon enough.
            case Recovered():
                self._tell(event)
            case _ if isinstance(event, Request) and self._is_input_closed:
                self._abandoned.set()  # No answer could come.
            case control.Stalled(description):
                self._worker_slots.fatal = JobResult(1, description)
        super()._on_event(event)
        self._refresh()

    def _on_death(self, label: int) -> None:
        if label in self._ranks and self._worker_slots.note_death(label):
            self._deaths[label] = self._loop.time()
            self._workers.demote(label)
            self._node.abort(AbortCause.RANK_DIED, self._ranks[label])
            self._refresh()

    def _on_worker_exit(self, rank: int, status: int, last_words: bytes) -> None:
        now, was_member = self._loop.time(), rank in self._ranks or rank in self._deaths
        silence = now - self._deaths.pop(rank, now)
        culprit = None
        if rank in self._ranks and status:
            culprit = self._node.abort(AbortCause.RANK_DIED, self._ranks[rank])
        is_first = culprit is not None and culprit == self._ranks[rank]
        failure = self._worker_slots.note_exit(rank, status, last_words, now, is_first)
        if failure and was_member and not self._stopped_at:
            self._tell(Fault(self._bootstrap.host, failure.reason, silence))
        if rank in self._ranks:
            cause = AbortCause.RANK_DIED if failure else AbortCause.RANK_LEFT
            self._node.abort(cause, self._ranks.pop(rank))
        if failure or status:
            self._workers.end_children(rank)
        if failure:
            is_expected = self._stopped_at or status == UNFINISHED
            self._relay.send(
                Notice(failure.reason, logging.INFO if is_expected else logging.WARNING)
            )
        # Not at once: a worker that cannot be started ends inside `_refresh`.
        self._loop.call_soon(self._refresh)

    def _on_network_failure(self, reason: str) -> None:
        self._relay.send(Notice(reason, logging.INFO))
        self._worker_slots.is_broken = True
        self._peer_watch.explain(reason, self._directive.heartbeat_timeout)
        self._refresh()

    def _on_unexplained_failure(self, reason: str) -> None:
        self._relay.send(Notice(reason))
        self._tell(Fault(self._bootstrap.host, reason))
        self._worker_slots.note_network_failure(reason)

    def _on_input_closed(self) -> None:
        """If only ssh's connection has broken, the coordinator still answers, and drains this."""
        self._is_input_closed = True
        if self._outcome.done() or not (self._bootstrap.is_remote and self._heard_at):
            self._abandoned.set()

    def _on_sigterm(self) -> None:
        now, grace_period = self._loop.time(), self._settings.grace_period
        outcome = JobResult(UNFINISHED, "stopped by SIGTERM before training had finished")
        self._loop.call_later(_DRAIN_SHARE * grace_period, self._quit, outcome, now)
        self._on_preemption_notice("SIGTERM")

    def _on_preemption_notice(self, what: str) -> None:
        if not self._is_preempted:
            self._is_preempted = True
            self._relay.send(Notice(f"{self._bootstrap.host} is draining after {what}"))
            self._node.commits.store.is_leaving = True
            self._node.commits.store.hurry()
            self._urge_workers()
            self._refresh()

    def _stop_workers(self, number: int, with_children: bool = True) -> None:
        # Workers that train need their loaders' processes for one more step.
        is_suspension = number == signal.SIGTERM and self._worker_slots.has_trained
        super()._stop_workers(number, with_children and not is_suspension)
        if is_suspension:  # Python runs no signal handler in the middle of a long operation.
            self._urge_workers()
        self._refresh()

    def _quit(self, outcome: JobResult, told_at: float | None = None) -> None:
        if self._outcome.done():
            return
        self._outcome.set_result(outcome)
        self._stopped_at = self._stopped_at or told_at
        for slot in self._worker_slots.in_phase("starting", "waiting", "member"):
            self._dismiss(slot)
        self._node.abort(AbortCause.MEMBER_LOST)
        if not self._workers.all_exited.is_set():
            self._stopped_at = self._stopped_at or self._loop.time()

    def _say_last_words(self, is_saved: bool) -> None:
        legacy = self._ledger.legacy(self._formation.number, is_saved)
        if legacy and self._settings.state_dir:
            self._relay.send(legacy)
        if self._outcome.done():
            self._relay.send(self._outcome.result())
