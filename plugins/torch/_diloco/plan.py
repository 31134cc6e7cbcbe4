"""Decides how replicas go on together after a change, from what each rank holds. Pure logic."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal.runtime.base.errors import MismatchError, StateError


class Status(enum.Enum):
    # Just made or loaded, and not yet compared with the other ranks.
    FRESH = enum.auto()
    READY = enum.auto()
    # The shared weights are on their way to it.
    WAITING = enum.auto()


class Standing(NamedTuple):
    settings: Mapping[str, object]
    replica: Hashable
    status: Status
    steps: int
    # For each fragment: its version, and whether it still has that round's outcome.
    versions: tuple[int, ...]
    has_last: tuple[bool, ...]
    # Ranks that agree on this and on `steps` have the same local weights.
    history: tuple[object, ...]
    rounds_begun: int
    # Digests of a fresh rank's shared state, and of each frozen parameter.
    digest: int
    frozen: Mapping[str, int]


@dataclass(frozen=True)
class Plan:
    steps: int
    versions: tuple[int, ...]
    # For a fragment whose last round some rank has missed, a rank that has it.
    tellers: Mapping[int, int]
    # The ranks that then have the newest shared weights.
    sound: frozenset[int]
    # By a replica's first rank: the member whose whole state the others take, if they differ...
    sources: Mapping[int, int]
    # ...or, if none has any, the rank that sends it the shared weights behind training.
    donors: Mapping[int, int]


def replicas_in(standings: Sequence[Standing]) -> list[list[int]]:
    """Raises on all ranks if their settings differ."""
    replicas: dict[Hashable, list[int]] = {}
    for rank, each in enumerate(standings):
        for name, value in standings[0].settings.items():
            if each.settings[name] != value:
                raise MismatchError(
                    f"DiLoCoOptimizer's {name} is {value} on rank 0, "
                    f"but {each.settings[name]} on rank {rank}"
                )
        replicas.setdefault(each.replica, []).append(rank)
    return list(replicas.values())


def plan(standings: Sequence[Standing], replicas: Sequence[Sequence[int]]) -> Plan:
    """A replica sends a round only once it has applied the last, so none is two behind."""
    ready = {rank: each for rank, each in enumerate(standings) if each.status is Status.READY}
    columns = list(zip(*(each.versions for each in ready.values()), strict=True))
    newest = tuple(map(max, columns))
    tellers = {
        fragment: rank
        for rank, each in reversed(ready.items())
        for fragment, version in enumerate(each.versions)
        if min(columns[fragment]) < version == newest[fragment] and each.has_last[fragment]
    }
    sound = frozenset(
        rank
        for rank, each in ready.items()
        if all(v + (f in tellers) >= newest[f] for f, v in enumerate(each.versions))
    )
    if not sound:
        raise StateError("the shared weights are lost, since no replica that has them is left")

    def progress(rank: int) -> tuple[int, int]:
        return standings[rank].steps, standings[rank].rounds_begun

    sources, empty, holders = {}, [], []
    for members in replicas:
        if not (candidates := [rank for rank in members if rank in sound]):
            empty.append(members[0])
            continue
        holders.append(source := max(candidates, key=progress))
        kinds = {(standings[rank].history, progress(rank)) for rank in members}
        if len(candidates) < len(members) or len(kinds) > 1:
            sources[members[0]] = source
    donors = {first: holders[number % len(holders)] for number, first in enumerate(empty)}
    steps = max(standings[rank].steps for rank in sound)
    return Plan(steps, newest, tellers, sound, sources, donors)
