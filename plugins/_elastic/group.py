"""All that the commit protocol needs of the job, so that a simulation can stand in for it."""

import os
import socket
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal._collectives import handles, meeting, objects, session
from shoal._collectives.collectives import Collectives, broadcast_all
from shoal._collectives.framework import framework_of
from shoal._collectives.ops import Max, Sum
from shoal._collectives.team import Team
from shoal.runtime.protocol.stdio import Notice


class Group:
    """This rank's place in the present generation, and collectives among all its ranks."""

    rank = staticmethod(session.rank)
    size = staticmethod(session.size)
    nodes = staticmethod(session.nodes)
    place_in_node = staticmethod(session.place_in_node)
    generation = staticmethod(session.generation)
    has_aborted = staticmethod(session.has_aborted)
    is_elastic = staticmethod(session.is_elastic)
    ledger = staticmethod(session.ledger)
    settings = staticmethod(session.settings)
    commits = staticmethod(session.commits)
    meet = staticmethod(meeting.meet)
    gather = staticmethod(objects.allgather_object)
    share_bytes = staticmethod(objects.share_bytes)

    def is_first(self) -> bool:
        """Whether it acts for its node."""
        return self.place_in_node()[0] == 0

    def host(self) -> str:
        return os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()

    def say(self, text: str) -> None:
        """Every rank may call it, and the user hears it once."""
        if self.rank() == 0:
            self.commits().tell(Notice(text))

    def highest(self, values: list[int], name: str) -> list[int] | None:
        """Of each value. None while some rank is in `join()`, where it adds zeros.

        Otherwise it also proves that all results from a GPU's engine so far are right.
        """
        used = 0
        while True:
            ledger = self.ledger()
            finished, used = (ledger.wait(used), ledger.used) if ledger else (0, 0)
            data = np.array([*values, used, -finished, -1], np.int64)
            session.queue.allreduce(data, data, Max, 1.0, 1.0, name, None, None, True)
            *highest, used, negated, absence = map(int, data)
            if absence == 0:
                return None
            if used <= (finished_by_all := -negated):
                if ledger:
                    ledger.note_agreement(finished_by_all)
                return highest

    def confirm(self) -> None:
        """Collective. Raises PeerLost unless all results from a GPU's engine so far are right."""
        if (ledger := self.ledger()) and ledger.is_on_one_node:
            ledger.wait()
        elif ledger:
            self.highest([], "elastic results")

    def broadcast_all(self, arrays: dict[str, Any], root: int) -> None:
        """In place."""
        broadcast_all(arrays, root)
        self.confirm()

    def sum_all(self, arrays: dict[str, Any], scale: float) -> None:
        """In place."""

        def start(array: Any, name: str) -> int:
            return Collectives(framework_of(array)).allreduce_async_(array, None, name, Sum, scale)

        handles.run_all(arrays, start)
        self.confirm()

    def exchange(self, sent: Mapping[int, Any], into: Mapping[int, Any]) -> None:
        """Sends an array to each of some ranks, and receives one from each of others."""
        handles.wait_for_all(Team(range(self.size()), "elastic shards").exchange(sent, into))
