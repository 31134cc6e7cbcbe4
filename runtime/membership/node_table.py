"""The coordinator's nodes, their slots, and the generation that they could form."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from shoal.runtime.protocol.commits import NO_COMMIT
from shoal.runtime.protocol.elastic import Directive, Seat, Status, Worker


@dataclass
class NodeRecord:
    id: int
    host: str
    capacity: int
    heard: float
    status: Status | None = None
    # The label of each slot that it should fill.
    slots: dict[int, int] = field(default_factory=dict)
    is_drained: bool = False
    # An address at which another node has reached it, and the node that is trying.
    address: str = ""
    witness: int | None = None
    # The others that every node has reached which has tried them.
    spares: list[str] = field(default_factory=list)
    # Whether it is silent and the job waits for it; and until when nothing is held against it.
    is_awaited: bool = False
    excused_until: float = 0.0
    directive: Directive | None = None

    @property
    def workers(self) -> list[Worker]:
        return self.status.workers if self.status else []

    @property
    def is_leaving(self) -> bool:
        return self.is_drained or bool(self.status and self.status.is_leaving)

    @property
    def can_have_peers(self) -> bool:
        return bool(self.address and self.status and self.status.has_engine)

    @property
    def holds_state(self) -> bool:
        has_commit = self.status is not None and self.status.commit != NO_COMMIT
        return has_commit or any(worker.has_state_since for worker in self.workers)


class NodeTable:
    """Nodes are kept in order of age."""

    def __init__(self) -> None:
        self.nodes: dict[int, NodeRecord] = {}
        # A worker that should leave, but must first hand the state to one that stays.
        self.carrier: tuple[NodeRecord, Worker] | None = None

    def allot(self, limit: int | None, most_nodes: int | None = None) -> None:
        """Gives out slots up to the limits, and changes as few as it can."""
        nodes = self.nodes.values()
        staying = sorted((n for n in nodes if not n.is_leaving), key=lambda node: not node.slots)
        room = dict.fromkeys(self.nodes, 0) | {n.id: n.capacity for n in staying[:most_nodes]}
        counts = {node.id: min(len(node.slots), room[node.id]) for node in nodes}
        total = sum(room.values())
        missing = min(total, limit or total) - sum(counts.values())
        for node in nodes if missing > 0 else reversed(nodes):
            change = max(-counts[node.id], min(missing, room[node.id] - counts[node.id]))
            counts[node.id] += change
            missing -= change
        taken = {worker.label for node in nodes for worker in node.workers}
        taken |= {label for node in nodes for label in node.slots.values()}
        labels = (label for label in itertools.count() if label not in taken)
        for node in nodes:
            if list(node.slots) != list(range(counts[node.id])):
                known = {worker.slot: worker.label for worker in node.workers} | node.slots
                node.slots = {
                    slot: known[slot] if slot in known else next(labels)
                    for slot in range(counts[node.id])
                }
        self.carrier = self._find_carrier(next(labels))

    def wanted_of(self, node: NodeRecord) -> dict[int, int]:
        if self.carrier and self.carrier[0] is node:
            return node.slots | {self.carrier[1].slot: self.carrier[1].label}
        return node.slots

    def plan(self, generation: int, limit: int | None) -> list[Seat]:
        """All who are or could be members, the longest-serving first. Empty if none has the state.

        Rank 0 is thus a survivor, which a script's own `sync` relies on.
        """
        ready = [
            (node, worker)
            for node in self.nodes.values()
            if node.status and node.status.generation == generation
            for worker in node.workers
            if worker.phase in ("waiting", "member") and node.slots.get(worker.slot) == worker.label
        ]
        if self.carrier:
            node, worker = self.carrier
            in_step = node.status and node.status.generation == generation
            if not (ready and in_step and worker.phase in ("waiting", "member")):
                return []
            ready = [self.carrier, *ready[: limit and max(1, limit - 1)]]
        if len({node.id for node, _ in ready}) > 1:
            first = min(ready, key=_seniority)[0]
            reachable = [(node, worker) for node, worker in ready if node.can_have_peers]
            ready = reachable if first.can_have_peers else [e for e in ready if e[0] is first]
        state_holders = {(node.id, worker.slot) for node, worker in self._state_holders()}
        if state_holders and not any(
            (node.id, worker.slot) in state_holders for node, worker in ready
        ):
            return []
        seats: dict[int, Seat] = {}
        for node, worker in sorted(ready, key=_seniority):
            assert node.status
            contact = node.status.contact
            ports = (contact.beacon_port, contact.p2p_port, contact.port)
            seat = Seat(node.id, [], node.address, *ports, node.host, node.spares)
            seats.setdefault(node.id, seat).slots.append(worker.slot)
        return list(seats.values())

    def choose_witnesses(self) -> dict[int, list[NodeRecord]]:
        """For each node, those whose addresses it should try. The oldest tries the others'."""
        known = [node for node in self.nodes.values() if node.status]
        asked: dict[int, list[NodeRecord]] = {}
        for node in known if len(known) > 1 else ():
            if not node.address:
                witness = self.nodes.get(node.witness) if node.witness is not None else None
                node.witness = (witness or known[node is known[0]]).id
                asked.setdefault(node.witness, []).append(node)
        return asked

    def settle_addresses(self) -> list[tuple[NodeRecord, NodeRecord]]:
        """Returns the pairs of which the first could not reach the second."""
        failed = []
        for node in self.nodes.values():
            witness = None if node.address or node.witness is None else self.nodes.get(node.witness)
            if witness and witness.status and node.id in witness.status.reached:
                node.address, *others = witness.status.reached[node.id] or [""]
                # Gloo's members cannot mix IPv4 and IPv6.
                node.spares = [each for each in others if (":" in each) == (":" in node.address)]
                failed += [] if node.address else [(witness, node)]
        return failed

    def blame(self, pairs: list[tuple[NodeRecord, NodeRecord]]) -> NodeRecord:
        """Of nodes that cannot reach each other, the one in most pairs, or else the youngest."""
        counts = Counter(node.id for pair in pairs for node in pair)
        return max(reversed(self.nodes.values()), key=lambda node: counts[node.id])

    def _state_holders(self) -> list[tuple[NodeRecord, Worker]]:
        """The workers that have the state, or else those whose nodes have the newest commit."""
        everyone = [
            (node, worker)
            for node in self.nodes.values()
            for worker in node.workers
            if worker.phase != "exiting"
        ]
        if with_state := [each for each in everyone if each[1].has_state_since]:
            return with_state
        # A node with no worker gets a stand-in, so that it still counts.
        return [
            (node, worker)
            for node in self.best_stocked()
            for worker in [w for w in node.workers if w.phase != "exiting"]
            or [Worker(0, -1, "down")]
        ]

    def best_stocked(self) -> list[NodeRecord]:
        commits = {node.id: node.status.commit for node in self.nodes.values() if node.status}
        best = max(commits.values(), default=NO_COMMIT)
        return [self.nodes[id] for id, commit in commits.items() if commit == best != NO_COMMIT]

    def _find_carrier(self, spare_label: int) -> tuple[NodeRecord, Worker] | None:
        state_holders = self._state_holders()
        if not state_holders or any(worker.slot in node.slots for node, worker in state_holders):
            return None
        node, worker = min(state_holders, key=_seniority)
        if worker.label >= 0:
            return node, worker
        label = self.carrier[1].label if self.carrier and self.carrier[0] is node else spare_label
        return node, Worker(0, label, "down")


def _seniority(entry: tuple[NodeRecord, Worker]) -> tuple[bool, int]:
    return not entry[1].has_state_since, entry[1].has_state_since
