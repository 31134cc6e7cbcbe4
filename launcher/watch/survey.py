"""What two looks at a job say about it. This is pure logic."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from shoal.runtime.protocol.inspection import Vitals
from shoal.runtime.protocol.wire import Message

# A straggler waits this much less of its time than the others, or has this share of their rate.
_WAITING_GAP = 0.2
_RATE_SHARE = 0.7


class RankStatus(msgspec.Struct):
    rank: int
    host: str
    pid: int
    steps_per_second: float
    # In cores, and as a share of the time.
    cpu: float
    waiting: float
    memory_bytes: int
    is_stopped: bool
    stack: str | None = None
    # Of each global batch, if a sampler deals them.
    share: float | None = None


class Pending(msgspec.Struct):
    operations: list[str]
    missing_ranks: list[int]


class NodeStatus(msgspec.Struct):
    host: str
    ranks: list[int]
    has_answered: bool = True


class SnapshotStatus(msgspec.Struct):
    sequence: int
    step: int | None
    location: str
    # Seconds since it was written.
    age: float


class Survey(Message, frozen=True):
    """`shoal status --json` prints this."""

    generation: int
    nodes: list[NodeStatus]
    ranks: list[RankStatus]
    straggler: int | None
    stuck: list[Pending]
    snapshot: SnapshotStatus | None = None


def compare(earlier: dict[int, Vitals], later: dict[int, Vitals], hosts: dict[int, str]) -> Survey:
    """By node. `hosts` has all that were asked."""
    ranks = []
    for node, now in later.items():
        then = earlier.get(node)
        if then is None or then.generation != now.generation:
            continue
        seconds, before = now.time - then.time, {each.pid: each for each in then.ranks}
        for new in now.ranks:
            old = before.get(new.pid, new)
            changes = (
                new.steps - old.steps,
                new.cpu_seconds - old.cpu_seconds,
                new.waited_seconds - old.waited_seconds,
            )
            rate, cpu, waiting = (each / seconds for each in changes)
            ranks.append(
                RankStatus(
                    new.rank,
                    now.host,
                    new.pid,
                    rate,
                    cpu,
                    min(1, waiting),
                    new.memory_bytes,
                    new.is_stopped,
                    share=new.share,
                )
            )
    ranks.sort(key=lambda each: each.rank)
    nodes = [
        NodeStatus(host, [each.rank for each in later[node].ranks])
        if node in later
        else NodeStatus(host, [], False)
        for node, host in hosts.items()
    ]
    generation = max((each.generation for each in later.values()), default=0)
    stuck = _lasting_waits(earlier.values(), later.values())
    return Survey(generation, nodes, ranks, None if stuck else find_straggler(ranks), stuck)


def find_straggler(ranks: list[RankStatus]) -> int | None:
    """The one that falls behind, or if they keep in step, that the others wait for."""
    if len(ranks) < 2:
        return None
    first, *rest = sorted(ranks, key=lambda each: each.steps_per_second)
    usual = statistics.median(each.steps_per_second for each in rest)
    # One step more or less in a short look is no difference.
    if first.steps_per_second < min(_RATE_SHARE * usual, usual - 2):
        return first.rank
    first, *rest = sorted(ranks, key=lambda each: each.waiting)
    return (
        first.rank
        if first.waiting + _WAITING_GAP < statistics.median(e.waiting for e in rest)
        else None
    )


def _lasting_waits(earlier: Iterable[Vitals], later: Iterable[Vitals]) -> list[Pending]:
    known = {(each.generation, identity) for each in earlier for identity, _, _ in each.waits}
    by_ranks = defaultdict(list)
    for vitals in later:
        for identity, what, missing in vitals.waits:
            if (vitals.generation, identity) in known:
                by_ranks[tuple(missing)].append(what)
    return [Pending(sorted(names), list(missing)) for missing, names in sorted(by_ranks.items())]
