"""Decides how a generation resumes, from what each of its ranks holds. This is pure logic."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.runtime.protocol.commits import NO_COMMIT, Commit, Held, Name


class Standing(NamedTuple):
    """What one rank brings."""

    # Whether it has trained in this call of `elastic.run`, and was then cut short.
    is_survivor: bool = False
    has_faulted: bool = False
    # Whether its live state is from an earlier call, and so newer than any commit.
    is_ahead: bool = False
    # The commit that it last wrote or fetched, and for per-rank state its steps until then.
    commit: Name = NO_COMMIT
    steps: int = 0
    # Its node's commits, if it is the first rank there.
    held: Held | None = None


class Source(enum.Enum):
    """Where the state comes from: the leader's live one, the commit, or each survivor's own."""

    LEADER, COMMIT, SURVIVORS = range(3)


@dataclass(frozen=True)
class Plan:
    """The same on all ranks. A node goes by its first rank."""

    source: Source
    # The one that the next commit follows.
    commit: Commit | None
    # The ranks that load the commit, or with per-rank state roll its common part back.
    loading: frozenset[int] = frozenset()
    # The nodes that drop a newer commit for it, and those that fetch it, with from whom.
    reverting: frozenset[int] = frozenset()
    fetching: Mapping[int, int] = field(default_factory=dict)
    # With per-rank state: the ranks that keep theirs, and the one whose common part all get.
    keeping: frozenset[int] = frozenset()
    leader: int = 0
    steps: int = 0


def plan(standings: Sequence[Standing], is_per_rank: bool) -> Plan:
    ranks = dict(enumerate(standings))
    nodes = {rank: each.held for rank, each in ranks.items() if each.held}
    keeping = frozenset(rank for rank, each in ranks.items() if each.is_survivor or each.is_ahead)
    if is_per_rank and keeping:
        # The one whose last commit is the oldest, so that no sample is skipped.
        steps, leader = min((ranks[rank].steps, rank) for rank in keeping)
        faulted = frozenset(r for r, each in ranks.items() if each.is_survivor and each.has_faulted)
        newest = furthest(standings)
        return Plan(Source.SURVIVORS, newest, faulted, keeping=keeping, leader=leader, steps=steps)
    best = _newest_whole([each for held in nodes.values() for each in _commits_in(held)])
    if best is None or standings[0].is_ahead:
        return Plan(Source.LEADER, best)
    holders = [r for r, held in nodes.items() if best.name in (c.name for c in _commits_in(held))]
    return Plan(
        Source.COMMIT,
        best,
        loading=frozenset(rank for rank, each in ranks.items() if not _is_at(each, best)),
        reverting=frozenset(r for r in holders if _commits_in(nodes[r])[0].name != best.name),
        fetching={rank: holders[rank % len(holders)] for rank in nodes if rank not in holders},
    )


def furthest(standings: Sequence[Standing]) -> Commit | None:
    """The commit with the highest sequence number on any node, whole or not."""
    commits = (each.held.commit for each in standings if each.held and each.held.commit)
    return max(commits, key=lambda commit: commit.sequence, default=None)


def has_had_whole_commit(standings: Sequence[Standing]) -> bool:
    """A first commit that no rank has seen whole was cut short, before any step."""
    commit, has_seen_one = furthest(standings), any(each.commit != NO_COMMIT for each in standings)
    return commit is not None and (commit.sequence > 1 or has_seen_one)


def _is_at(rank: Standing, commit: Commit) -> bool:
    """Shards never are, since they must be dealt out anew."""
    is_intact = rank.is_survivor and not rank.has_faulted
    return is_intact and rank.commit == commit.name and not commit.part_count


def _commits_in(held: Held) -> list[Commit]:
    return [each for each in (held.commit, held.previous) if each]


def _newest_whole(commits: list[Commit]) -> Commit | None:
    owners: dict[Name, set[object]] = {each.name: set() for each in commits}
    for commit in commits:
        owners[commit.name].update([part.owner for part in commit.parts], commit.shards)
    whole = (
        each for each in commits if len(owners[each.name]) >= each.part_count + each.shard_count
    )
    return max(whole, key=lambda commit: commit.name, default=None)
