"""The hands of a real ElasticNode, with a model of its workers and its network."""

from collections import deque

from shoal.runtime.membership.elastic_node import ElasticNode
from shoal.runtime.protocol.commits import NO_COMMIT
from shoal.runtime.protocol.control import Contact
from shoal.runtime.protocol.inspection import RankVitals, Vitals
from shoal.runtime.protocol.requests import Stage

# The chance in each round that a worker in that phase gets on.
_PACE = {"starting": 0.7, "member": 0.8, "dying": 0.4}


class Node:
    def __init__(self, job, id, capacity):
        self.job, self.id, self.capacity = job, id, capacity
        self.member = ElasticNode(id, str(id), capacity, job.settings, self, job.now)
        self.slots = self.member.slots
        self.contact = Contact([f"{id}.first", f"{id}.second"], 1, b"", 2, b"", "machine")
        # Nodes reach only those on their own side, and the coordinator is on side 0.
        self.side, self.addresses = 0, self.contact.addresses
        self.inbox, self.outbox = deque(), deque()
        self.commit = NO_COMMIT
        self.is_stopping = self.is_aborted = self.is_asked_to_regroup = False
        self.has_quit = self.has_engine = False
        # Fields of its status that a test replaces.
        self.said = {}
        self._exits, self._reached, self._unreachable = {}, {}, {}
        self._stuck_since, self._steps = job.now, 0
        # The labels of the members that hang.
        self.hung = set()

    @property
    def members(self):
        return self.slots.in_phase("member")

    def run_round(self):
        """Returns its status."""
        now = self.job.now
        self.member.beat(now, frozen=[])
        self._run_workers(now)
        self._try_peers(now)
        self.member.tend(now)
        facts = {"reached": self._reached, "unreachable": self._unreachable} | self.said
        return self.member.status(
            self.contact, commit=self.commit, has_engine=self.has_engine, **facts
        )

    def vitals(self):
        """While there is no step, each rank waits for the one before it, as in a ring."""
        now, formation = self.job.now, self.member.formation
        size, ranks, waits = sum(len(seat.slots) for seat in formation.seats), [], []
        for slot in self.members:
            rank, is_hung = self.member.ranks[slot.label], slot.label in self.hung
            ranks.append(RankVitals(rank, 0, self._steps, 0 if is_hung else now, 0, 0, False))
            if not (is_hung or self.is_aborted) and now > self._stuck_since and size > 1:
                waits.append((hash((rank, self._steps)), f"it on rank {rank}", [(rank - 1) % size]))
        return Vitals(0, str(self.id), formation.number, now, ranks, waits, self.is_aborted)

    def kill(self, label):
        if not self.member.note_death(label, self.job.now) or self.job.chance(0.3):
            self._exit(label, -9)

    def note_step(self, number):
        generation = self.member.formation.number
        self.commit, self._stuck_since = (generation, number), self.job.now
        self._steps += 1
        for label in self.member.ranks:
            self.slots.note(Stage(label, "synced"), generation)
            self.slots.note(Stage(label, "committed", number), generation)

    def _run_workers(self, now):
        for label, status in list(self._exits.items()):
            self._exit(label, status)
        for slot in self.slots.in_phase("starting", "dying", *["member"] * self.is_aborted):
            is_hung = slot.phase == "member" and slot.label in self.hung
            if is_hung or not self.job.chance(_PACE[slot.phase]):
                continue
            if slot.phase == "dying":
                self._exit(slot.label, -9)
            else:
                self.slots.note(Stage(slot.label, "entered"), 0)
                self.member.note_registration(slot.label)

    def _exit(self, label, status):
        self._exits.pop(label, None)
        self.hung.discard(label)
        self.member.note_exit(label, status, b"", self.job.now)

    def _try_peers(self, now):
        """A probe's result stays, and a wait for a peer is explained after the timeout."""
        directive = self.member.directive
        self.has_engine = self.has_engine or (directive.has_peers and self.job.chance(0.5))
        self._reached = {
            id: self._reached[id] if id in self._reached else self._reach(id)
            for id in directive.probe
        }
        self._unreachable = {}
        if now >= self._stuck_since + directive.heartbeat_timeout and self.members:
            # As in a real job, all wait for the hub and the hub for all.
            hub, *others = self.member.formation.seats or [None]
            for seat in (others if hub.node == self.id else [hub]) if hub else ():
                if seat.address not in (answering := self._reach(seat.node)):
                    self._unreachable[seat.node] = [a for a in seat.spares if a in answering]

    def _reach(self, id):
        peer = self.job.nodes.get(id)
        return peer.addresses if peer and peer.side == self.side else []

    # The hands.

    def end_worker(self, label, dismissal):
        assert label in self.hung or not self.slots.find(label).has_hung, "the wrong rank is blamed"
        self._exits[label] = -9 if dismissal is None else dismissal

    def terminate_worker(self, label):
        self._exits[label] = -15

    def stop_workers(self, signal):
        self.is_stopping = True
        for slot in self.slots.in_phase("starting", "member"):
            self._exits[slot.label] = -signal

    def begin_generation(self, generation, index):
        assert self.has_engine or len(generation.table.nodes) == 1, "seated with no engine"
        self.is_aborted = self.is_asked_to_regroup = False
        self._stuck_since = self.job.now

    def ask_to_regroup(self):
        self.is_asked_to_regroup = True

    def abort(self, cause=None, rank=-1):
        self.is_aborted = True

    def quit(self, outcome):
        self.has_quit = True

    def _ignore(self, *_, **__):
        pass

    end_generation = abort
    provide_for = take_charge = start_worker = tell = _ignore
