"""What node 0 does for all nodes in one generation, apart from ordering their requests."""

from collections import defaultdict
from collections.abc import Callable

from shoal.runtime.base.ranks import RankTable
from shoal.runtime.protocol import collectives
from shoal.runtime.protocol.collectives import NO_KEY, HubMessage, Stall
from shoal.runtime.protocol.requests import Set
from shoal.runtime.transport.tree import HUB


class Hub:
    """`publish` reaches every node, this one too. Only `stalls` may be called on another thread."""

    def __init__(self, table: RankTable, publish: Callable[[HubMessage], None]) -> None:
        self._nodes = table.nodes
        self._publish = publish
        self._aborted: set[int] = set()
        self._waiting: dict[int, list[Stall]] = {}
        # For each request that is waited for, the node's wait by which it was first seen.
        self._first_seen: dict[bytes, tuple[int, int]] = {}

    def handle(self, node: int, message: HubMessage) -> None:
        match message:
            case collectives.Waiting(stalls):
                self._waiting = self._waiting | {node: stalls}
            case Set() | collectives.Departed():
                self._publish(message)
            case collectives.Aborted():
                self._note_abort(node, message)

    def stalls(self, own: list[Stall]) -> list[Stall]:
        """What the whole job waits for, from each node's latest waits."""
        found, requests = [], defaultdict[bytes, dict[int, Stall]](dict)
        for node, stalls in sorted((self._waiting | {HUB: own}).items()):
            for stall in stalls:
                if stall.key == NO_KEY:
                    found.append(stall._replace(identity=hash((node, stall.identity))))
                else:
                    requests[stall.key].setdefault(node, stall)
        earlier, self._first_seen = self._first_seen, {}
        for key, waits in requests.items():
            seen = [(node, stall.identity) for node, stall in waits.items()]
            first = self._first_seen[key] = earlier[key] if earlier.get(key) in seen else seen[0]
            missing = [
                rank
                for node, ranks in enumerate(self._nodes)
                for rank in (waits[node].missing if node in waits else ranks)
            ]
            if missing:
                found.append(Stall(hash(first), key, waits[first[0]].what, missing))
        return found

    def _note_abort(self, node: int, aborted: collectives.Aborted) -> None:
        if not self._aborted:
            self._publish(aborted)
        self._aborted.add(node)
        if len(self._aborted) == len(self._nodes):
            self._publish(collectives.Dismissed())
