"""An elastic job with no processes: the real coordinator and slots, and a model of the rest.

Time moves in rounds. Messages keep their order on each link, but may be late, and are lost while
the link is cut.
"""

import math
import random
from collections import deque

from shoal.runtime.base.settings import Settings
from shoal.runtime.membership import events
from shoal.runtime.membership.elastic_coordinator import ElasticCoordinator
from shoal.runtime.membership.worker_slots import WorkerSlots
from shoal.runtime.protocol.commits import NO_COMMIT
from shoal.runtime.protocol.control import Contact
from shoal.runtime.protocol.elastic import Directive, Formation, Release, Status
from shoal.runtime.protocol.requests import Stage

ROUND = 1.0
SETTINGS = Settings(heartbeat_timeout=5, elastic_timeout=40)
CONTACT = Contact(["10.0.0.1"], 1, b"", 2, b"", "machine")


class Node:
    def __init__(self, id, capacity, now):
        self.id, self.capacity, self.heard_at = id, capacity, now
        self.worker_slots = WorkerSlots(str(id))
        self.directive = Directive(SETTINGS.heartbeat_timeout, SETTINGS.elastic_timeout)
        self.formation = Formation(0, [])
        self.commit = NO_COMMIT
        self.is_aborted = self.is_preempted = False
        # Nodes reach only those on their own side, and the coordinator is on side 0.
        self.side = 0
        self.inbox, self.outbox = deque(), deque()

    @property
    def members(self):
        return self.worker_slots.in_phase("member")

    def obey(self, order, now):
        self.heard_at = now
        if isinstance(order, Directive):
            self.directive = order
            self.worker_slots.want(order.slots)
            self.is_aborted |= order.abort == self.formation.number
        elif order.number > self.formation.number:
            self.formation, self.is_aborted = order, False
            slots = next((seat.slots for seat in order.seats if seat.node == self.id), [])
            if self.id in order.members and not slots:
                self.worker_slots.is_broken = True
            else:
                for slot in self.worker_slots.seat(slots)[1]:
                    slot.phase = "exiting"

    def tend_workers(self, now, choices):
        worker_slots = self.worker_slots
        for slot in worker_slots.in_phase("exiting"):
            worker_slots.note_exit(slot.label, 0, b"", now)
        for slot in worker_slots.in_phase("dying"):
            if choices.random() < 0.4:
                worker_slots.note_exit(slot.label, -9, b"", now)
        for slot in worker_slots.in_phase("starting"):
            if choices.random() < 0.7:
                worker_slots.note(Stage(slot.label, "entered"), 0)
                slot.phase = "waiting"
        for slot in self.members if self.is_aborted else ():
            if choices.random() < 0.8:
                slot.phase = "waiting"
        for slot in worker_slots.surplus():
            slot.phase = "exiting"
        worker_slots.fill(now)

    def status(self):
        directive, worker_slots = self.directive, self.worker_slots
        return Status(
            *(str(self.id), self.capacity, CONTACT, worker_slots.report(), self.formation.number),
            members=self.formation.members if directive.wants_members else [],
            is_broken=worker_slots.is_broken,
            commit=self.commit,
            has_state_dir=True,
            has_engine=True,
            is_training=worker_slots.has_trained,
            is_leaving=self.is_preempted or directive.leave,
            is_preempted=self.is_preempted,
            has_short_lease=directive.has_short_lease,
            reached=dict.fromkeys(directive.probe, CONTACT.addresses),
        )


class Simulation:
    def __init__(self, seed, nodes):
        self.choices = choices = random.Random(seed)
        self.now, self.ids = 0.0, iter(range(10**9))
        self.wanted_nodes = nodes
        self.maximum = choices.choice([None, None, max(2, nodes)])
        self.minimum = choices.randint(1, min(2, nodes))
        self.nodes, self.farewells = {}, []
        self.lateness = choices.choice([0, 0, 0.3])
        self.steps = 0
        self.trained = Formation(0, [])
        self.formed = 0
        self.start_coordinator()
        self.replenish()

    def start_coordinator(self):
        limits = events.Limits(
            self.minimum,
            self.minimum,
            self.maximum,
            self.maximum,
            is_open=True,
            is_alone=True,
            has_begun=bool(self.formed),
        )
        self.coordinator = ElasticCoordinator(limits, SETTINGS, 1 + int(self.now), self.now)

    def replenish(self):
        while sum(not node.is_preempted for node in self.nodes.values()) < self.wanted_nodes:
            node = Node(next(self.ids), self.choices.randint(1, 2), self.now)
            self.nodes[node.id] = node

    def suffer_a_fault(self):
        choices = self.choices
        victims = list(self.nodes.values())
        victims = choices.sample(
            victims, min(len(victims), choices.choice([1, 1, 2, choices.randint(1, len(victims))]))
        )
        kind = choices.choice(["worker", "node", "notice", "partition", "heal", "restart", "join"])
        for node in victims:
            self.afflict(node, kind)
        if kind == "heal":
            self.heal()
        elif kind == "join":
            self.replenish()
        elif kind == "restart":
            was_running, self.coordinator = self.coordinator, None
            if not was_running or choices.random() < 0.5:
                self.start_coordinator()

    def afflict(self, node, kind):
        if kind == "worker":
            for slot in node.worker_slots.in_phase("starting", "waiting", "member")[:1]:
                if not node.worker_slots.note_death(slot.label) or self.choices.random() < 0.3:
                    node.worker_slots.note_exit(slot.label, -9, b"", self.now)
        elif kind == "node":
            self.remove(node, says_farewell=self.choices.random() < 0.5)
        elif kind == "notice":
            node.is_preempted = True
        elif kind == "partition":
            node.side = 1

    def heal(self):
        for node in self.nodes.values():
            node.side = 0

    def remove(self, node, says_farewell):
        del self.nodes[node.id]
        if says_farewell and node.side == 0:
            self.farewells.append(events.Lost(node.id, "exited", has_exited=True))

    def advance(self):
        self.now += ROUND
        batch, self.farewells = self.farewells, []
        for node in list(self.nodes.values()):
            batch += self.run_node(node)
        if self.coordinator:
            for action in self.coordinator.handle(batch, self.now):
                if isinstance(action, events.Send) and action.node in self.nodes:
                    self.check_order(action.order)
                    self.nodes[action.node].inbox.append(action.order)
        self.train()

    def run_node(self, node):
        if node.side:
            node.inbox.clear()
        # A link is late for one round at a time.
        is_late = int(self.now) % 2 and self.choices.random() < self.lateness
        while node.inbox and not is_late:
            if isinstance(order := node.inbox.popleft(), Release):
                self.remove(node, says_farewell=True)
                return []
            node.obey(order, self.now)
        if self.now - node.heard_at >= (node.directive.lease or math.inf):
            self.remove(node, says_farewell=True)
            return []
        node.tend_workers(self.now, self.choices)
        node.outbox.append(events.Heard(node.id, node.status()))
        if is_late:
            return []
        sent, node.outbox = node.outbox, deque()
        return [] if node.side else sent

    def check_order(self, order):
        if isinstance(order, Formation) and order.seats and order.number != self.formed:
            self.formed = order.number
            places = [(seat.node, slot) for seat in order.seats for slot in seat.slots]
            assert len(set(places)) == len(places), "a worker has two ranks"
            assert len({seat.node for seat in order.seats}) == len(order.seats)
            assert self.minimum <= len(places) <= (self.maximum or len(places)), order

    def train(self):
        """A generation takes a step if all its members are there and can reach each other."""
        formations = {n.formation.number: n.formation for n in self.nodes.values() if n.members}
        stepping = []
        for formation in formations.values():
            nodes = [self.nodes.get(seat.node) for seat in formation.seats]
            if all(
                node
                and node.formation.number == formation.number
                and not node.is_aborted
                and len(node.members) == len(seat.slots)
                and node.side == nodes[0].side
                for node, seat in zip(nodes, formation.seats, strict=True)
            ):
                stepping.append((formation, nodes))
        assert len(stepping) <= 1, "two generations train at once"
        for formation, nodes in stepping:
            assert formation.number >= self.trained.number, "an old generation came back"
            self.trained, self.steps = formation, self.steps + 1
            regroups = any(n.directive.regroup == formation.number for n in nodes)
            for node in nodes:
                node.commit, node.is_aborted = (formation.number, self.steps), regroups
                for slot in node.members:
                    node.worker_slots.note(Stage(slot.label, "synced"), formation.number)
                    node.worker_slots.note(
                        Stage(slot.label, "committed", self.steps), formation.number
                    )

    def is_at_full_strength(self):
        slots = sum(node.capacity for node in self.nodes.values())
        size = sum(len(seat.slots) for seat in self.trained.seats)
        is_settled = not any(node.is_preempted for node in self.nodes.values())
        return is_settled and size == min(slots, self.maximum or slots)

    def run(self, rounds):
        for _ in range(rounds):
            if self.choices.random() < 0.3 and self.nodes:
                self.suffer_a_fault()
            self.advance()
        # Faults stop. As a scheduler would, bring back whatever exits.
        self.heal()
        for _ in range(200):
            if not self.coordinator or self.coordinator.outcome:
                for node in list(self.nodes.values()) if self.coordinator else ():
                    self.remove(node, says_farewell=False)
                self.start_coordinator()
            self.replenish()
            steps = self.steps
            self.advance()
            if self.steps > steps and self.is_at_full_strength():
                return
        raise AssertionError("no progress at full strength")
