"""Topologies that change with every step. Each yields (send to, receive from) without end."""

import itertools
from collections.abc import Callable, Iterator

from shoal._decentralized.graphs import Graph, require

Schedule = Iterator[tuple[list[int], list[int]]]


def GetDynamicOnePeerSendRecvRanks(topo: Graph, self_rank: int) -> Schedule:
    """Each rank sends to one of its out-neighbours at a time, the nearest ahead first."""
    size = len(topo)
    require(self_rank in topo, f"the topology has no rank {self_rank}")

    def turns(rank: int) -> list[int]:
        peers = (int(peer) for peer in topo.successors(rank) if peer != rank)
        return sorted(peers, key=lambda peer: (peer - rank) % size)

    own = turns(self_rank)
    senders = sorted(int(peer) for peer in topo.predecessors(self_rank) if peer != self_rank)
    theirs = {sender: turns(sender) for sender in senders}
    for step in itertools.count():
        sources = [peer for peer, order in theirs.items() if order[step % len(order)] == self_rank]
        yield [own[step % len(own)]] if own else [], sources


def GetExp2DynamicSendRecvMachineRanks(
    world_size: int, local_size: int, self_rank: int, local_rank: int
) -> Schedule:
    """Yields the numbers of machines, at distances 1, 2, 4 and so on."""
    machines, machine, own_local_rank = _place(world_size, local_size, self_rank)
    require(machines >= 2, "this schedule needs at least two machines")
    require(local_rank == own_local_rank, "local_rank must be self_rank modulo local_size")
    for step in itertools.count():
        distance = _doubling(step, machines)
        yield [(machine + distance) % machines], [(machine - distance) % machines]


def GetInnerOuterRingDynamicSendRecvRanks(
    world_size: int, local_size: int, self_rank: int
) -> Schedule:
    """One rank of each machine sends to the next machine, and the others around a ring."""
    yield from _inner_outer(world_size, local_size, self_rank, lambda step, count: 1)


def GetInnerOuterExpo2DynamicSendRecvRanks(
    world_size: int, local_size: int, self_rank: int
) -> Schedule:
    """As the ring schedule, but at distances that double."""
    require(world_size > local_size, "this schedule needs at least two machines")
    yield from _inner_outer(world_size, local_size, self_rank, _doubling)


def _inner_outer(
    world_size: int, local_size: int, self_rank: int, distance: Callable[[int, int], int]
) -> Schedule:
    machines, machine, local_rank = _place(world_size, local_size, self_rank)
    require(local_size >= 3, "this schedule needs at least three ranks on each machine")
    for step in itertools.count():
        outgoing = step % local_size
        if local_rank == outgoing:
            ring = [each * local_size + outgoing for each in range(machines)]
        else:
            ring = [machine * local_size + each for each in range(local_size) if each != outgoing]
        place, stride = ring.index(self_rank), distance(step, len(ring))
        yield [ring[(place + stride) % len(ring)]], [ring[(place - stride) % len(ring)]]


def _place(world_size: int, local_size: int, rank: int) -> tuple[int, int, int]:
    """The number of machines, and the rank's machine and local rank."""
    require(local_size > 0 and world_size % local_size == 0, "local_size must divide world_size")
    require(0 <= rank < world_size, f"self_rank must be from 0 to {world_size - 1}, not {rank}")
    return world_size // local_size, *divmod(rank, local_size)


def _doubling(step: int, count: int) -> int:
    return 1 << step % (count - 1).bit_length()
