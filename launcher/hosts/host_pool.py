"""Which hosts should have a daemon, and when one that failed may try again. Pure logic."""

import random
from dataclasses import dataclass, replace

from shoal.launcher.hosts.lists import Host


@dataclass
class _Run:
    node: int
    since: float
    is_draining: bool = False


class HostPool:
    def __init__(self, cooldown: tuple[float, float]) -> None:
        self._cooldown = cooldown
        self._slots: dict[Host, int] = {}
        self._runs: dict[Host, _Run] = {}
        self._failures: dict[Host, int] = {}
        self._not_before: dict[Host, float] = {}
        # Drained by hand, and so left alone for as long as they stay listed.
        self._barred: set[Host] = set()
        self._nodes_started = 0

    def relist(
        self, placed: list[tuple[Host, int]]
    ) -> tuple[list[tuple[int, str, int]], list[int]]:
        """Returns the nodes whose slots have changed, with host and slots, and those to drain."""
        earlier = self._slots
        self._slots = {replace(host, slots=None, listings=1): count for host, count in placed}
        self._barred &= self._slots.keys()
        changed, delisted = [], []
        for host, run in self._runs.items():
            if host not in self._slots and not run.is_draining:
                run.is_draining = True
                delisted.append(run.node)
            elif host not in self._barred and self._slots.get(host) not in (
                None,
                earlier.get(host),
            ):
                run.is_draining = False  # It may be back before it could hand its state over.
                changed.append((run.node, host.name, self._slots[host]))
        return changed, delisted

    def take_due(self, now: float) -> list[tuple[int, Host, int]]:
        """The nodes to start, with their hosts and slots."""
        due = []
        for host, slots in self._slots.items():
            is_free = host not in self._runs and host not in self._barred
            if is_free and now >= self._not_before.get(host, now):
                self._runs[host] = _Run(self._nodes_started, now)
                due.append((self._nodes_started, host, slots))
                self._nodes_started += 1
        return due

    def bar(self, node: int) -> None:
        for host, run in self._runs.items():
            if run.node == node:
                run.is_draining = True
                self._barred.add(host)

    def note_end(self, node: int, now: float) -> None:
        host = next((host for host, run in self._runs.items() if run.node == node), None)
        if host is None or (run := self._runs.pop(host)).is_draining:
            return
        low, high = self._cooldown
        # A host that has lasted starts with a clean record.
        failures = 1 if now - run.since > 2 * high else min(self._failures.get(host, 0) + 1, 32)
        self._failures[host] = failures
        self._not_before[host] = now + min(high, low * 2**failures + random.uniform(0, low))

    @property
    def unfailing_slots(self) -> int:
        return sum(slots for host, slots in self._slots.items() if host not in self._failures)
