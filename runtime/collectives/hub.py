"""What node 0 does for all nodes in one generation."""

import threading
from collections.abc import Callable

from shoal.runtime.base.ranks import RankTable
from shoal.runtime.collectives.sequencer import Sequencer
from shoal.runtime.protocol import collectives
from shoal.runtime.protocol.collectives import HubMessage, Stall
from shoal.runtime.protocol.requests import Set
from shoal.runtime.transport.star import HUB


class Hub:
    """Every node, this one too, gets the same messages in the same order.

    `send` reaches other nodes and `receive` this one. Only `stalls` may be called from another
    thread.
    """

    def __init__(
        self,
        table: RankTable,
        fusion_bytes: int,
        send: Callable[[list[int], HubMessage], None],
        receive: Callable[[HubMessage], None],
    ) -> None:
        self._nodes = range(len(table.nodes))
        self._sequencer = Sequencer(table, fusion_bytes)
        self._lock = threading.Lock()
        self._send = send
        self._receive = receive
        self._listeners: list[int] = []
        # Messages for nodes that may not have connected yet.
        self._held: dict[int, list[HubMessage]] = {node: [] for node in self._nodes if node != HUB}
        self._aborted: set[int] = set()

    def handle(self, node: int, message: HubMessage) -> None:
        if node not in self._nodes:
            return
        if node in self._held:
            self._listeners.append(node)
            for held in self._held.pop(node):
                self._send([node], held)
        match message:
            case collectives.Announce(announcements):
                with self._lock:
                    decisions = self._sequencer.announce(node, announcements)
                for decision in decisions:
                    self._publish(decision)
            case collectives.Waiting(stalls):
                with self._lock:
                    self._sequencer.note_waiting(node, stalls)
            case Set() | collectives.Departed():
                self._publish(message)
            case collectives.Aborted():
                self._note_abort(node, message)

    def start_next_transfer(self) -> bool:
        """False if none is waiting."""
        if transfer := self._sequencer.next_transfer():
            self._publish(transfer)
        return transfer is not None

    def stalls(self, own: list[Stall]) -> list[Stall]:
        with self._lock:
            self._sequencer.note_waiting(HUB, own)
            return self._sequencer.stalls()

    def _note_abort(self, node: int, aborted: collectives.Aborted) -> None:
        if not self._aborted:
            self._publish(aborted)
        self._aborted.add(node)
        if len(self._aborted) == len(self._nodes):
            self._publish(collectives.Dismissed())

    def _publish(self, message: HubMessage) -> None:
        self._send(self._listeners, message)
        for held in self._held.values():
            held.append(message)
        self._receive(message)
