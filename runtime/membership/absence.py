"""What the coordinator makes of nodes that are silent, or cannot reach each other.

Silence does not tell a machine that is gone from a network that is down. So a silent node is
evicted at once only if the job can go on without it, and is otherwise waited for.
"""

from dataclasses import dataclass, field

from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.events import Limits
from shoal.runtime.membership.node_table import NodeRecord, NodeTable


@dataclass
class Findings:
    notices: list[str] = field(default_factory=list)
    evictions: list[tuple[NodeRecord, str]] = field(default_factory=list)
    # Whether a member has another address now, which takes a new generation.
    has_rerouted: bool = False


class Absence:
    def __init__(self, node_table: NodeTable, settings: Settings, limits: Limits) -> None:
        self._node_table = node_table
        self._timeout = settings.heartbeat_timeout
        self._patience = max(settings.elastic_timeout, self._timeout)
        self._period = settings.stall_warning
        self._limits = limits
        self._announced_at = 0.0

    def hear(self, node: NodeRecord, now: float) -> str:
        """Call this before the node's record changes. Returns a notice, or nothing."""
        if not node.status or self._is_in_touch(node, now):
            return ""
        # Those that fell silent with it get time to return too, and what they say of each other
        # may date from the outage.
        for other in self._node_table.nodes.values():
            if abs(other.heard - node.heard) < self._timeout / 2:
                other.excused_until = now + self._timeout
        was_awaited, node.is_awaited = node.is_awaited, False
        return f"{node.host} is back after {now - node.heard:.0f} s" if was_awaited else ""

    def judge(self, now: float, may_wait: bool, needs_holders: bool) -> Findings:
        """Without `needs_holders`, the state can come from storage, or there is none yet."""
        findings = Findings()
        self._judge_silence(findings, now, may_wait, needs_holders)
        self._judge_pairs(findings, now)
        return findings

    def due(self, node: NodeRecord) -> float:
        """When its silence counts."""
        return max(node.heard + self._timeout, node.excused_until)

    def _judge_silence(
        self, findings: Findings, now: float, may_wait: bool, needs_holders: bool
    ) -> None:
        silent = [n for n in self._node_table.nodes.values() if n.status and now >= self.due(n)]
        need = self._need(now, needs_holders) if silent and may_wait else ""
        awaited = []
        for node in silent:
            is_needed = need and node.status and not node.status.is_preempted
            if is_needed and now < node.heard + self._patience:
                awaited.append(node)
            else:
                seconds = f"{now - node.heard:.0f}" if node.is_awaited else f"{self._timeout:g}"
                findings.evictions.append((node, f"silent for {seconds} s"))
        is_due = self._period and now >= self._announced_at + self._period
        if awaited and (is_due or not any(node.is_awaited for node in awaited)):
            self._announced_at, seconds = now, f"{now - min(n.heard for n in awaited):.0f}"
            findings.notices.append(
                f"no word from {name_hosts(awaited)} for {seconds} s; waiting for up to "
                f"{self._patience:g} s, since {need}"
            )
        for node in awaited:
            node.is_awaited = True

    def _need(self, now: float, needs_holders: bool) -> str:
        """Why the nodes that are in touch cannot go on by themselves, if they cannot."""
        present = [
            n for n in self._node_table.nodes.values() if n.status and self._is_in_touch(n, now)
        ]
        if needs_holders and not _hold_the_whole_state(present):
            return "no other node has the training state"
        slots = [node.capacity for node in present if not node.is_leaving]
        if len(slots) < self._limits.fewest_nodes:
            return "the others are too few for --nnodes"
        if sum(slots) < self._limits.minimum:
            return "the others are too few for --min-np"
        return ""

    def _judge_pairs(self, findings: Findings, now: float) -> None:
        nodes = self._node_table.nodes
        # A node that has just died, or has just come back, is not its accuser's fault.
        trusted = {
            id for id, n in nodes.items() if self._is_in_touch(n, now) and now >= n.excused_until
        }
        pairs = [p for p in self._node_table.settle_addresses() if {p[0].id, p[1].id} <= trusted]
        for node in map(nodes.__getitem__, sorted(trusted)):
            for id, spares in node.status.unreachable.items() if node.status else ():
                if id not in trusted or nodes[id].address in spares:
                    continue
                if usable := [each for each in nodes[id].spares if each in spares]:
                    findings.notices.append(
                        f"{node.host} cannot reach {nodes[id].host} at {nodes[id].address}, "
                        f"so all will use {usable[0]}"
                    )
                    nodes[id].address, *nodes[id].spares = usable
                    nodes[id].excused_until, findings.has_rerouted = now + self._timeout, True
                    trusted.remove(id)
                else:
                    pairs.append((node, nodes[id]))
        if pairs:
            culprit = self._node_table.blame(pairs)
            first, second = next(pair for pair in pairs if any(n is culprit for n in pair))
            findings.evictions.append((culprit, f"{first.host} cannot reach {second.host}"))

    def _is_in_touch(self, node: NodeRecord, now: float) -> bool:
        return now - node.heard < self._timeout / 2


_MOST_NAMED = 16


def name_hosts(nodes: list[NodeRecord]) -> str:
    hosts = sorted({node.host for node in nodes})
    return ", ".join(hosts[:_MOST_NAMED]) + " and others" * (len(hosts) > _MOST_NAMED)


def _hold_the_whole_state(nodes: list[NodeRecord]) -> bool:
    holders = [node.status for node in nodes if node.status and node.holds_state]
    if not holders:
        return False
    newest = max(holders, key=lambda status: status.commit)
    parts = {part for each in holders if each.commit[0] == newest.commit[0] for part in each.parts}
    return len(parts) >= newest.part_count
