"""An elastic job with no processes: the real coordinator, nodes and pool of hosts.

Time moves in rounds. Messages keep their order on each link, but may be late, and are lost while
the link is cut.
"""

import itertools
import random

from shoal.launcher.hosts.host_pool import HostPool
from shoal.launcher.hosts.lists import Host
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership import events
from shoal.runtime.membership.elastic_coordinator import ElasticCoordinator
from shoal.runtime.membership.health import HangWatch
from shoal.runtime.protocol.commits import NO_COMMIT
from shoal.runtime.protocol.elastic import Formation, Release
from support.simulated_node import Node

ROUND = 1.0
HANG_TIMEOUT = 12


class Simulation:
    """The seed decides whatever `fixed` does not."""

    faults = ("worker", "node", "notice", "partition", "address", "heal", "join")

    def __init__(self, seed, nodes, **fixed):
        self.choices = choices = random.Random(seed)
        self.now, self.wanted_nodes = 0.0, nodes
        self.maximum = choices.choice([None, None, max(2, nodes)])
        self.minimum = choices.randint(1, min(2, nodes))
        self.lateness = choices.choice([0, 0, 0.3])
        self.state_dir, self.slots = choices.choice(self.state_dirs), None
        self.has_hangs = self.chance(0.3)
        self.faults += ("hang",) * self.has_hangs
        vars(self).update(fixed)
        self.settings = Settings(heartbeat_timeout=5, elastic_timeout=40, state_dir=self.state_dir)
        self.nodes, self.events, self.notices = {}, [], []
        self.steps = self.formed = 0
        self.trained = Formation(0, [])
        # Whether the coordinator has been told of a commit.
        self.has_had_state = False
        self.start_coordinator()
        self.replenish()

    def chance(self, probability):
        return self.choices.random() < probability

    def new_capacity(self):
        return self.slots or self.choices.randint(1, 2)

    def add_node(self, id, capacity):
        self.nodes[id] = Node(self, id, capacity)

    def remove(self, node, says_farewell):
        del self.nodes[node.id]
        if says_farewell and node.side == 0:
            self.events.append(events.Lost(node.id, "exited", has_exited=True))

    def cut_off(self, *ids):
        for id in ids:
            self.nodes[id].side = 1 + id

    def has_said(self, text):
        return any(text in notice for notice in self.notices)

    def suffer(self, kind):
        choices, nodes = self.choices, list(self.nodes.values())
        count = choices.choice([1, 1, 2, choices.randint(1, len(nodes))])
        for node in choices.sample(nodes, min(len(nodes), count)):
            self.afflict(node, kind)
        if kind == "heal":
            self.heal()
        elif kind == "join":
            self.replenish()

    def afflict(self, node, kind):
        if kind == "worker":
            for slot in node.slots.in_phase("starting", "waiting", "member")[:1]:
                node.kill(slot.label)
        elif kind == "hang":
            node.hung.update(slot.label for slot in node.members[:1])
        elif kind == "node":
            self.remove(node, says_farewell=self.chance(0.5))
        elif kind == "notice":
            node.member.is_preempted = True
        elif kind == "partition":
            node.side = 1
        elif kind == "address":
            node.addresses = node.addresses[1:]

    def heal(self):
        for node in self.nodes.values():
            node.side, node.addresses = 0, node.contact.addresses

    def wait(self, rounds):
        for _ in range(rounds):
            self.advance()

    def advance(self):
        self.now += ROUND
        batch, self.events = self.events, []
        for node in list(self.nodes.values()):
            batch += self.run_node(node)
        for action in self.coordinator.handle(batch, self.now) if self.coordinator else ():
            if isinstance(action, events.Send):
                self.send(action.node, action.order)
            else:
                self.notices.append(action.text)
        self.train()
        if self.has_hangs and self.coordinator:
            self.look_for_hangs()

    def look_for_hangs(self):
        asked = [self.nodes.get(id) for id, each in self.coordinator.nodes.items() if each.status]
        is_in_touch = all(node and not node.side for node in asked)
        nodes = {node.id: node.vitals() for node in asked if is_in_touch}
        if finding := self.hang_watch.observe(nodes, self.now, self.coordinator.is_regrouping()):
            self.notices.append(finding.text)
            self.events.append(finding)
            assert not finding.text.startswith("all ranks hung"), "a fault passed for a deadlock"
            if finding.text.startswith("all ranks may hang"):  # It is for the owner to act.
                for node in asked:
                    for label in sorted(node.hung & node.member.ranks.keys()):
                        node.kill(label)

    def send(self, id, order):
        if id in self.nodes:
            self.check_order(order)
            self.nodes[id].inbox.append(order)

    def run_node(self, node):
        if node.side:
            node.inbox.clear()
        # A link is late for one round at a time.
        is_late = int(self.now) % 2 and self.chance(self.lateness)
        while node.inbox and not is_late:
            node.member.hear(node.inbox.popleft(), self.now)
        node.outbox.append(events.Heard(node.id, node.run_round()))
        if node.has_quit:
            self.remove(node, says_farewell=True)
        if is_late or node.has_quit:
            return []
        sent = [] if node.side else list(node.outbox)
        node.outbox.clear()
        if sent and node.commit != NO_COMMIT and not self.state_dir:
            self.has_had_state |= node.id in self.coordinator.nodes
        return sent

    def check_order(self, order):
        if isinstance(order, Formation) and order.seats and order.number != self.formed:
            self.formed = order.number
            places = [(seat.node, slot) for seat in order.seats for slot in seat.slots]
            assert len(set(places)) == len(places), "a worker has two ranks"
            assert len({seat.node for seat in order.seats}) == len(order.seats)
            assert self.minimum <= len(places) <= (self.maximum or len(places)), order

    def train(self):
        """A generation takes a step if all its members are there and can reach each other."""
        running = [node.member.formation for node in self.nodes.values() if not node.is_aborted]
        stepping = []
        for formation in {each.number: each for each in running if each.seats}.values():
            # With no state directory there is no lease, so a generation that is cut off whole
            # trains on until it hears of its eviction. Nothing that it does reaches the job.
            if not self.state_dir and self.coordinator.nodes.keys().isdisjoint(formation.members):
                continue
            nodes = [self.nodes.get(seat.node) for seat in formation.seats]
            if all(
                node
                and node.member.formation.number == formation.number
                and not (node.is_aborted or node.hung & node.member.ranks.keys())
                and len(node.members) == len(seat.slots)
                and node.side == nodes[0].side
                and (len(nodes) == 1 or seat.address in node.addresses)
                for node, seat in zip(nodes, formation.seats, strict=True)
            ):
                stepping.append((formation, nodes))
        assert len(stepping) <= 1, "two generations train at once"
        for formation, nodes in stepping:
            assert formation.number >= self.trained.number, "an old generation came back"
            if self.has_had_state and not self.state_dir:
                assert any(n.commit != NO_COMMIT for n in nodes), "training began anew, in silence"
            self.trained, self.steps = formation, self.steps + 1
            regroups = any(node.is_asked_to_regroup for node in nodes)
            for node in nodes:
                node.note_step(self.steps)
                node.is_aborted = regroups

    def is_at_full_strength(self):
        slots = sum(node.capacity for node in self.nodes.values())
        size = sum(len(seat.slots) for seat in self.trained.seats)
        staying = sum(not node.member.is_preempted for node in self.nodes.values())
        is_settled = staying == len(self.nodes) >= self.wanted_nodes
        return is_settled and size == min(slots, self.maximum or slots)

    def run(self, rounds):
        for _ in range(rounds):
            if self.chance(0.3) and self.nodes:
                self.suffer(self.choices.choice(self.faults))
            self.advance()
        # Faults stop. As a scheduler would, bring back whatever exits.
        self.heal()
        for round in range(200):
            for node in list(self.nodes.values()) if round == 100 else ():
                if node.member.is_preempted:  # Its host cannot start again while it has the state.
                    self.remove(node, says_farewell=False)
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


class Standalone(Simulation):
    """`shoal coordinator`, which may be restarted, and nodes that start themselves."""

    faults = (*Simulation.faults, "restart")
    state_dirs = ("somewhere",)

    def __init__(self, seed, nodes, **fixed):
        self._ids = itertools.count()
        super().__init__(seed, nodes, **fixed)

    def start_coordinator(self):
        sizes = self.minimum, self.minimum, self.maximum, self.maximum
        limits = events.Limits(*sizes, is_open=True, is_alone=True, has_begun=bool(self.formed))
        self.coordinator = ElasticCoordinator(limits, self.settings, 1 + int(self.now), self.now)
        self.hang_watch = HangWatch(HANG_TIMEOUT, can_replace=True)

    def replenish(self):
        staying = sum(not node.member.is_preempted for node in self.nodes.values())
        for _ in range(self.wanted_nodes - staying):
            self.add_node(next(self._ids), self.new_capacity())

    def suffer(self, kind):
        super().suffer(kind)
        if kind == "restart":
            was_running, self.coordinator = self.coordinator, None
            if not was_running or self.chance(0.5):
                self.start_coordinator()


class Launch(Simulation):
    """`launch --min-np`, which starts a daemon on each listed host, and again when it has gone."""

    faults = (*Simulation.faults, "delist")
    state_dirs = ("", "somewhere")
    relists = True

    def start_coordinator(self):
        sizes = self.minimum, self.minimum, self.maximum, self.maximum
        limits = events.Limits(*sizes, is_open=True, needs_lease=bool(self.state_dir))
        self.coordinator = ElasticCoordinator(limits, self.settings, 0, self.now)
        self.hang_watch = HangWatch(HANG_TIMEOUT, can_replace=True)
        self._pool = HostPool(cooldown=(3, 3))
        self._hosts = [(Host(str(n)), self.new_capacity()) for n in range(self.wanted_nodes)]
        self.events, self.formed, self.trained = [], 0, Formation(0, [])
        self.has_had_state = False

    def replenish(self):
        self._relist(self._hosts)

    def suffer(self, kind):
        super().suffer(kind)
        if kind == "delist":
            self._relist([host for host in self._hosts if self.chance(0.7)])

    def remove(self, node, says_farewell):
        super().remove(node, says_farewell)
        if says_farewell:
            self._pool.note_end(node.id, self.now)

    def send(self, id, order):
        super().send(id, order)
        if isinstance(order, Release):  # The launcher cuts its ssh off.
            self._pool.note_end(id, self.now)

    def advance(self):
        is_wanted = self.relists and not self.coordinator.is_ending
        for id, _, capacity in self._pool.take_due(self.now) if is_wanted else ():
            self.events.append(events.Expected(id, str(id), capacity))
            self.add_node(id, capacity)
        # The launcher's limit on a daemon's start.
        for id, record in self.coordinator.nodes.items():
            if not record.status and self.now >= record.heard + self.settings.start_timeout:
                self.events.append(events.Lost(id, "did not start", has_exited=False))
        super().advance()

    def _relist(self, hosts):
        changed, delisted = self._pool.relist(hosts)
        self.events += [events.Expected(*each) for each in changed]
        self.events += map(events.Drain, delisted)
