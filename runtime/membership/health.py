"""Finds ranks that hang, from successive looks at the whole job.

A rank gives a *sign of life* when it takes a step, or spends time in a call that waits for others.
It hangs if it is awaited and gives no sign. So one that is blocked on a third is never blamed.
One that polls gives no sign either, and is spared if its own waits lead to a rank with none.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.protocol.inspection import RankVitals, Vitals

# More looks find a hang sooner, and cost each daemon a little time.
_LOOKS_PER_TIMEOUT = 20
_LONGEST_INTERVAL = 15.0
# A look that is later than this shows that it was the watcher who slept.
_LATENESS = 2.0
# So many hangs end the job, if it trained for less than the timeout between them.
_MOST_IN_A_ROW = 3
_WAITS_SHOWN = 4
_ADVICE = "If that is meant, put the work in `with elastic.expect_delay():`, or set --hang-timeout"


class Finding(NamedTuple):
    text: str
    # The ranks whose stacks to show, and those to kill and replace.
    shown: tuple[int, ...] = ()
    hung: tuple[int, ...] = ()
    is_fatal: bool = False
    generation: int = 0


@dataclass
class _Wait:
    since: float
    what: str
    missing: frozenset[int]
    # The rank that waits. With none, all that are not missing do.
    owner: int | None


class HangWatch:
    """Without `can_replace`, a hang is fatal. Call `observe` at each `interval`."""

    def __init__(self, timeout: float, can_replace: bool) -> None:
        self._timeout, self._can_replace = timeout, can_replace
        self.interval = min(timeout / _LOOKS_PER_TIMEOUT, _LONGEST_INTERVAL)
        # Only time in which the job could be seen counts.
        self._time = self._looked_at = self._killed_at = 0.0
        self._in_a_row = 0
        self._is_over = False
        self._hosts: dict[int, str] = {}
        self._begin(0)

    def observe(self, nodes: dict[int, Vitals], now: float, is_regrouping: bool) -> Finding | None:
        """`nodes` is empty unless all have answered. If `is_regrouping`, all ranks are awaited
        on the nodes where the generation has ended.
        """
        elapsed, self._looked_at = min(now - self._looked_at, self.interval + _LATENESS), now
        if (generation := max((each.generation for each in nodes.values()), default=0)) == 0:
            return None
        if generation != self._generation:
            self._is_over = False
            self._begin(generation)
        nodes = {id: each for id, each in nodes.items() if each.generation == generation}
        ranks = {r.rank: r for each in nodes.values() for r in each.ranks if not r.has_left}
        # An elastic job's daemons see to stopped ranks. If all are stopped, that is on purpose.
        stopped = [each.is_stopped for each in ranks.values()]
        if self._is_over or all(stopped) or (self._can_replace and any(stopped)):
            return None
        self._time += elapsed
        self._hosts = {r.rank: each.host for each in nodes.values() for r in each.ranks}
        has_changed = self._note_ranks(ranks) | self._note_waits(nodes, is_regrouping)
        if has_changed:
            self._still_since, self._still_ranks = self._time, ranks
        finding = self._judge(any(each.has_ended for each in nodes.values()))
        self._is_over = bool(finding and finding.is_fatal)
        return finding and finding._replace(generation=generation)

    def _begin(self, generation: int) -> None:
        self._generation = generation
        self._ranks: dict[int, RankVitals] = {}
        self._signs: dict[int, float] = {}
        self._waits: dict[tuple[int, int], _Wait] = {}
        # Since when no step has been taken and no wait has begun or ended, and the ranks then.
        self._still_since, self._still_ranks = self._time, self._ranks
        self._announced_stillness: float | None = None
        self._warned: set[int] = set()
        self._killed: set[int] = set()

    def _note_ranks(self, ranks: dict[int, RankVitals]) -> bool:
        """Returns whether any has got on."""
        earlier, self._ranks, has_got_on = self._ranks, ranks, False
        for rank, new in ranks.items():
            old = earlier.get(rank)
            is_on = not old or (old.steps, old.delay) != (new.steps, new.delay)
            if is_on or (old and old.waited_seconds != new.waited_seconds):
                self._signs[rank] = self._time
            has_got_on |= is_on
        return has_got_on

    def _note_waits(self, nodes: dict[int, Vitals], is_regrouping: bool) -> bool:
        """Returns whether any has begun or ended."""
        earlier, self._waits = self._waits, {}
        for id, node in nodes.items():
            waits = node.waits
            if is_regrouping and node.has_ended:
                waits = [*waits, (0, "the regrouping", list(self._ranks))]
            for identity, what, missing in waits:
                since = earlier[id, identity].since if (id, identity) in earlier else self._time
                owner = what.rpartition(" on rank ")[2]
                self._waits[id, identity] = _Wait(
                    since, what, frozenset(missing), int(owner) if owner.isdecimal() else None
                )
        return earlier.keys() != self._waits.keys()

    def _judge(self, has_ended: bool) -> Finding | None:
        silences, free = self._silences(), self._ranks_that_wait_for_nobody()
        spared = self._ranks_that_wait_for(free)
        suspects = {r: s for r, s in silences.items() if r not in spared and r not in self._killed}
        if not free and self._is_stuck():
            is_silent = all(self._signs[rank] <= self._still_since for rank in self._ranks)
            if is_silent or not any(self._signs[rank] <= self._still_since for rank in suspects):
                return self._deadlock()
        if hung := [rank for rank, seconds in suspects.items() if seconds >= self._limit(rank)]:
            return self._hang(sorted(hung), min(suspects[rank] for rank in hung))
        late = {rank for rank, seconds in suspects.items() if seconds >= self._limit(rank) / 2}
        unwarned, self._warned = sorted(late - self._warned), late
        if unwarned:
            first = unwarned[0]
            return Finding(
                f"the others have waited {suspects[first]:.0f} s for {describe_ranks(unwarned)}, "
                f"which counts as a hang at {self._limit(first):g} s. {_ADVICE}"
            )
        return None if self._waits or has_ended else self._standstill()

    def _silences(self) -> dict[int, float]:
        """For how long each rank has been awaited, with no sign of life."""
        since: dict[int, float] = {}
        for wait in sorted(self._waits.values(), key=lambda wait: -wait.since):
            since |= dict.fromkeys(wait.missing & self._ranks.keys(), wait.since)
        return {rank: self._time - max(time, self._signs[rank]) for rank, time in since.items()}

    def _waiters(self, wait: _Wait) -> set[int]:
        return self._ranks.keys() - wait.missing if wait.owner is None else {wait.owner}

    def _ranks_that_wait_for_nobody(self) -> set[int]:
        """With those that are awaited but have gone, which is a fault of another kind."""
        everyone = set(self._ranks).union(*(wait.missing for wait in self._waits.values()))
        return everyone.difference(*map(self._waiters, self._waits.values()))

    def _ranks_that_wait_for(self, ranks: set[int]) -> set[int]:
        """Directly, or through others."""
        waits_for: dict[int, list[_Wait]] = {}
        for wait in {(each.owner, each.missing): each for each in self._waits.values()}.values():
            for rank in wait.missing:
                waits_for.setdefault(rank, []).append(wait)
        found, unvisited = set[int](), list(ranks)
        while unvisited:
            for wait in waits_for.pop(unvisited.pop(), ()):
                unvisited += (new := self._waiters(wait) - found)
                found |= new
        return found

    def _limit(self, rank: int) -> float:
        return self._ranks[rank].delay.seconds or self._timeout

    def _is_stuck(self) -> bool:
        """Whether nothing has moved for every rank's limit, and each is blocked or silent."""
        seconds, then = self._time - self._still_since, self._still_ranks
        waited = (each.waited_seconds - then[r].waited_seconds for r, each in self._ranks.items())
        is_overdue = seconds >= max(map(self._limit, self._ranks))
        return is_overdue and all(each == 0 or each > seconds / 2 for each in waited)

    def _hang(self, ranks: list[int], seconds: float) -> Finding:
        hosts = ", ".join(sorted({self._hosts[rank] for rank in ranks}))
        names = sorted({w.what for w in self._waits.values() if not w.missing.isdisjoint(ranks)})
        text = (
            f"{describe_ranks(ranks)} on {hosts} hung: "
            f"the others waited {seconds:.0f} s in {', '.join(names[:_WAITS_SHOWN])}"
        )
        trained = self._time - seconds - self._killed_at
        if not self._killed:  # Hangs in one generation are one event.
            self._in_a_row = 1 + self._in_a_row * (trained < self._timeout)
        self._killed_at = self._time
        self._killed.update(ranks)
        if self._can_replace and self._in_a_row < _MOST_IN_A_ROW:
            return Finding(text, tuple(ranks), hung=tuple(ranks))
        if self._can_replace:
            text += f"; that is {self._in_a_row} hangs in a row, so replacing ranks does not help"
        return Finding(text, tuple(ranks), is_fatal=True)

    def _deadlock(self) -> Finding:
        waits = sorted({(w.what, describe_ranks(w.missing)) for w in self._waits.values()})
        lines = [f"\n  {what} lacks {ranks}" for what, ranks in waits[:_WAITS_SHOWN]]
        seconds = self._time - self._still_since
        text = f"all ranks hung: they waited {seconds:.0f} s for each other{''.join(lines)}"
        return Finding(text, tuple(self._ranks), is_fatal=True)

    def _standstill(self) -> Finding | None:
        """Nobody waits, so this may be work that all ranks do, and it is only reported."""
        since = max(self._signs[rank] for rank in self._ranks)
        is_overdue = self._time - since >= max(map(self._limit, self._ranks))
        if not is_overdue or since == self._announced_stillness:
            return None
        self._announced_stillness = since
        text = (
            f"all ranks may hang: none has stepped or communicated for {self._time - since:.0f} s"
        )
        return Finding(f"{text}. {_ADVICE}", tuple(self._ranks))
