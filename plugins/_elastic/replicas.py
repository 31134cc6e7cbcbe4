"""Finds a rank whose weights have been corrupted in silence, by comparing digests."""

import time
from collections import Counter, deque
from typing import Any, NamedTuple

from shoal._elastic import arrays
from shoal._elastic.group import Group
from shoal.runtime.base.errors import HostsUpdatedInterrupt
from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.protocol.commits import Name

# Timed commits take no more than this share of the time either, so each of those is checked.
_TIME_SHARE = 0.02
# A script that averages its weights only now and then would otherwise roll back for ever.
_MOST_TIES = 3
_RECURS = (
    ". That keeps happening, so suspect a machine's memory, machines that round differently, or a "
    "script that changes its weights differently on each rank"
)


class _Report(NamedTuple):
    digests: dict[str, int]
    failures: int
    ties: int
    has_sound_commit: bool
    host: str


class Diverged(HostsUpdatedInterrupt):
    """The job must roll back, since a damaged rank's gradients have reached all the others."""


class ReplicaCheck:
    """It runs before a commit, so that the damage cannot get into one."""

    def __init__(self) -> None:
        self._due_at = 0.0
        # The checks in a row that have found a difference, and all that first found no majority.
        self._failures = self._ties = 0
        # The last commits that are known to be free of such damage. Some may have been cut short.
        self.sound_commits: deque[Name] = deque(maxlen=8)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def run(self, group: Group, replicas: dict[str, Any], step: int, last_commit: Name) -> None:
        started, digest = time.monotonic(), arrays.current().digest
        digests = {name: digest(each) for name, each in replicas.items()}
        self._due_at = started + (time.monotonic() - started) / _TIME_SHARE
        own = _Report(
            digests, self._failures, self._ties, last_commit in self.sound_commits, group.host()
        )
        reports = group.gather(own, "elastic digests")
        common = [name for name in digests if all(name in each.digests for each in reports)]
        votes = [tuple(each.digests[name] for name in common) for each in reports]
        ((winner, count),) = Counter(votes).most_common(1)
        self._failures = 0 if count == len(votes) else 1 + max(each.failures for each in reports)
        if not self._failures:
            return
        names = [name for n, name in enumerate(common) if any(v[n] != winner[n] for v in votes)]
        what = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        if has_majority := 2 * count > len(votes):
            odd = [rank for rank, each in enumerate(votes) if each != winner]
            hosts = ", ".join(sorted({reports[rank].host for rank in odd}))
            finding = f"{describe_ranks(odd)} on {hosts} differed from the majority in {what}"
        else:
            finding = f"the ranks differed in {what}, with no majority"
        can_undo = any(each.has_sound_commit for each in reports) or not has_majority
        self._ties = max(each.ties for each in reports) + (self._failures == 1 and not has_majority)
        if self._failures == 1 and can_undo and (has_majority or self._ties <= _MOST_TIES):
            group.say(f"at step {step}, {finding}, so the job rolls back to its last commit")
            self._due_at = 0.0
            raise Diverged
        if self._failures.bit_count() == 1:  # Ever more rarely.
            cure = "all take the majority's values" if has_majority else "the job goes on"
            group.say(f"at step {step}, {finding}; {cure}{_RECURS * (self._failures > 1)}")
        if has_majority:
            healed = {f"elastic healing {name}": replicas[name] for name in names}
            group.broadcast_all(healed, votes.index(winner))
