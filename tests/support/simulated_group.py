"""Collectives among greenlets, in place of `shoal._elastic.group.Group`."""

import pickle
from collections import Counter, defaultdict

import numpy as np

from shoal.runtime.base.errors import PeerLost
from support.commit_parts import SETTINGS


class Generation:
    """What its ranks share."""

    def __init__(self, number, table):
        self.number, self.table = number, table
        # After a rank has left, only unfinished operations fail. After a death, any may.
        self.has_aborted = self.is_broken = False
        self.arrivals = defaultdict(dict)


class Group:
    """`pause(until)` lets other ranks run, at least until that function returns True."""

    def __init__(self, pause, chance, client):
        self._pause, self._chance, self._client = pause, chance, client
        self.current = None

    def enter(self, generation, rank):
        self.current, self._rank, self._calls = generation, rank, Counter()
        self._position = generation.table.position(rank)

    def rank(self):
        return self._rank

    def size(self):
        return self._position.size

    def nodes(self):
        return self.current.table

    def place_in_node(self):
        return self._position.local_rank, self._position.local_size

    def is_first(self):
        return self.place_in_node()[0] == 0

    def generation(self):
        return self.current.number

    def has_aborted(self):
        return self.current.has_aborted

    def host(self):
        return "simulated"

    def say(self, text):
        pass

    def ledger(self):
        return None

    def confirm(self):
        pass

    def is_elastic(self):
        return True

    def settings(self):
        return SETTINGS

    def commits(self):
        return self._client

    def gather(self, value, name):
        arrivals = self._arrivals(name)
        arrivals[self._rank] = pickle.dumps(value)
        self._wait(lambda: len(arrivals) == self.size())
        return [pickle.loads(arrivals[rank]) for rank in range(self.size())]

    def meet(self, name):
        self.gather(None, name)

    def highest(self, values, name):
        return [max(each) for each in zip(*self.gather(values, name), strict=True)]

    def share_bytes(self, produce, root, name):
        return self.gather(produce and produce(), name)[root]

    def broadcast_all(self, arrays, root):
        for name, array in arrays.items():
            self._receive(array, self.gather(array if self._rank == root else None, name)[root])

    def sum_all(self, arrays, scale):
        for name, array in arrays.items():
            self._receive(array, scale * np.sum(self.gather(array, name), axis=0))

    def exchange(self, sent, into):
        """Senders wait for nobody."""
        for rank, array in sent.items():
            self._arrivals((self._rank, rank))["sent"] = array.copy()
        for rank, array in into.items():
            mailbox = self._arrivals((rank, self._rank))
            self._wait(mailbox.__len__)
            self._receive(array, mailbox["sent"])

    def _arrivals(self, name):
        self._calls[name] += 1
        return self.current.arrivals[name, self._calls[name]]

    def _receive(self, array, data):
        """A fault can leave it half written."""
        half = len(array) // 2
        array[:half] = data[:half]
        self._wait(lambda: True)
        array[half:] = data[half:]

    def _wait(self, is_done):
        generation = self.current
        self._pause(lambda: generation.has_aborted or is_done())
        if not is_done() or (generation.is_broken and self._chance(0.5)):
            raise PeerLost("a rank is lost")
