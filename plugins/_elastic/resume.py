"""Decides how a generation resumes, from what each of its ranks holds. This is pure logic."""

import enum
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shoal.runtime.protocol.commits import NO_COMMIT, Commit, Held, Name


class Position(NamedTuple):
    """A point in training. A later one compares as greater."""

    generation: int
    step: int
    # That of the last commit before it, since a script may change its state between two steps.
    sequence: int


class Standing(NamedTuple):
    """What one rank brings."""

    # Whether it has trained in this call of `elastic.run`, and was then cut short.
    is_survivor: bool = False
    has_faulted: bool = False
    # Whether its live state is from an earlier call, and so newer than any commit.
    is_ahead: bool = False
    # The commit that it last wrote or fetched, and for decentralized state its steps until then.
    commit: Name = NO_COMMIT
    steps: int = 0
    # The steps that it has finished.
    step: int = 0
    # Where it has proved that it can take its live state back to, or why it cannot.
    position: Position | None = None
    doubt: str = ""
    # Whether the script wants the commit, and whether it has values that no other rank could give.
    wants_rollback: bool = False
    has_own_values: bool = False
    has_reset_hooks: bool = False
    # Its seats in the last commits, and its generators' seeds.
    seats: Mapping[Name, int] = {}
    seeds: Mapping[str, int | None] = {}
    # Its node's commits, if it is the first rank there.
    held: Held | None = None
    # Whether its device meshes have new shards that are still empty, or why they could not get any.
    is_blank: bool = False
    mesh_obstacle: str = ""


class Source(enum.Enum):
    # Rank 0's state as it stands, since there is nothing to go on from.
    START = enum.auto()
    COMMIT = enum.auto()
    # The live state of the ranks that are furthest.
    LIVE = enum.auto()
    # Each survivor's own, in decentralized training.
    SURVIVORS = enum.auto()


@dataclass(frozen=True)
class Plan:
    """The same on all ranks. A node goes by its first rank."""

    source: Source
    # The one that the next commit follows.
    commit: Commit | None
    # The ranks that load the commit, or with decentralized state roll its common part back.
    loading: frozenset[int] = frozenset()
    # The nodes that drop a newer commit for it, and those that fetch it, with from whom.
    reverting: frozenset[int] = frozenset()
    fetching: Mapping[int, int] = field(default_factory=dict)
    # The ranks that keep their live state, those of them that first go back to their bookmarks, and
    # the one that gives the others what they lack.
    keeping: frozenset[int] = frozenset()
    rewinding: frozenset[int] = frozenset()
    leader: int = 0
    steps: int = 0
    # Whether all others take the leader's values, and nothing changes them before `sync`.
    is_sync_redundant: bool = False
    # Whether no node that stays has the newest commit.
    must_commit: bool = False
    # The seat that each newcomer takes, if the commit has so many.
    seats: Mapping[int, int] = field(default_factory=dict)
    # Why no survivor's live state will do.
    doubt: str = ""


def plan(standings: Sequence[Standing], is_decentralized: bool) -> Plan:
    ranks = dict(enumerate(standings))
    nodes = {rank: each.held for rank, each in ranks.items() if each.held}
    trained = frozenset(rank for rank, each in ranks.items() if each.is_survivor or each.is_ahead)
    newcomers = [rank for rank in ranks if rank not in trained]
    if is_decentralized and trained:
        # The one whose last commit is the oldest, so that no sample is skipped.
        steps, leader = min((ranks[rank].steps, rank) for rank in trained)
        faulted = frozenset(r for r, each in ranks.items() if each.is_survivor and each.has_faulted)
        found = Plan(Source.SURVIVORS, furthest(standings), faulted, keeping=trained)
        return replace(found, leader=leader, steps=steps, seats={r: r for r in newcomers})
    best = _newest_whole([each for held in nodes.values() for each in _commits_in(held)])
    if standings[0].is_ahead:
        return Plan(Source.START, best, seats={rank: rank for rank in newcomers})
    holders = [r for r, held in nodes.items() if best and best.name in _names_in(held)]
    lacking = [rank for rank in nodes if rank not in holders] if best else []
    taken = {each.seats.get(best.name) for each in standings} if best else set()
    free = (seat for seat in itertools.count() if seat not in taken)
    intact = frozenset(rank for rank, each in ranks.items() if best and _is_at(each, best))
    keeping, doubt = _furthest_live(ranks, intact, best)
    common = Plan(
        Source.COMMIT,
        best,
        fetching={rank: holders[rank % len(holders)] for rank in lacking},
        seats=dict(zip(newcomers, free, strict=False)),
    )
    # Where every node has the very commit that the survivors are at, loading it is quicker.
    if keeping - intact or (keeping and lacking):
        is_newest = best and best.name >= max(each.commit for each in standings)
        is_kept = is_newest and any(not nodes[rank].is_leaving for rank in holders)
        live = replace(common, source=Source.LIVE, keeping=keeping, rewinding=keeping - intact)
        has_hooks = any(each.has_reset_hooks for each in standings)
        is_final = len(keeping) == len(live.rewinding) == 1 and not has_hooks
        return replace(
            live, leader=min(keeping), is_sync_redundant=is_final, must_commit=not is_kept
        )
    if best is None:
        return Plan(Source.START, None)
    return replace(
        common,
        loading=frozenset(ranks) - intact,
        reverting=frozenset(r for r in holders if _names_in(nodes[r])[0] != best.name),
        keeping=intact,
        doubt=doubt,
    )


def _furthest_live(
    ranks: dict[int, Standing], intact: frozenset[int], commit: Commit | None
) -> tuple[frozenset[int], str]:
    """The ranks whose live state is the newest that there is, or why that is the commit's."""
    floor = Position(commit.generation, commit.step or 0, commit.sequence) if commit else None
    positions = {r: floor if r in intact else each.position for r, each in ranks.items()}
    newest = max(filter(None, positions.values()), default=None)
    keeping = frozenset(rank for rank, each in positions.items() if each == newest)
    if wanted := next((each.doubt for each in ranks.values() if each.wants_rollback), ""):
        return frozenset(), wanted
    if not newest or (floor and newest[:2] < floor[:2]):
        return frozenset(), next((each.doubt for each in ranks.values() if each.doubt), "")
    if any(e.is_survivor and e.has_own_values and r not in keeping for r, e in ranks.items()):
        return frozenset(), "the ranks have values of their own, and had finished different steps"
    return keeping, ""


def furthest(standings: Sequence[Standing]) -> Commit | None:
    """The commit with the highest sequence number on any node, whole or not."""
    commits = (each.held.commit for each in standings if each.held and each.held.commit)
    return max(commits, key=lambda commit: commit.sequence, default=None)


def has_had_whole_commit(standings: Sequence[Standing]) -> bool:
    """A first commit that no rank has seen whole was cut short, before any step."""
    commit, has_seen_one = furthest(standings), any(each.commit != NO_COMMIT for each in standings)
    has_trained = any(each.is_survivor for each in standings)
    return has_trained or (commit is not None and (commit.sequence > 1 or has_seen_one))


def _is_at(rank: Standing, commit: Commit) -> bool:
    """Shards never are, since they must be dealt out anew."""
    is_intact = rank.is_survivor and not rank.has_faulted and rank.step == (commit.step or 0)
    return is_intact and rank.commit == commit.name and not commit.part_count


def _commits_in(held: Held) -> list[Commit]:
    return [each for each in (held.commit, held.previous) if each]


def _names_in(held: Held) -> list[Name]:
    return [each.name for each in _commits_in(held)]


def _newest_whole(commits: list[Commit]) -> Commit | None:
    owners: dict[Name, set[object]] = {each.name: set() for each in commits}
    for commit in commits:
        owners[commit.name].update([part.owner for part in commit.parts], commit.shards)
    whole = (
        each for each in commits if len(owners[each.name]) >= each.part_count + each.shard_count
    )
    return max(whole, key=lambda commit: commit.name, default=None)
