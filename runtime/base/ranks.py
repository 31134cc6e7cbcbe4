"""Ranks and where they run."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Self

import msgspec

# A job's table of ranks, and what its nodes say of each other, must each fit a control message.
MAX_NODES = 4096
MAX_RANKS = 1 << 20


class Position(msgspec.Struct, frozen=True):
    """One rank's place in the job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    machine_rank: int
    machine_size: int
    cross_rank: int
    cross_size: int


class RankTable(msgspec.Struct, frozen=True):
    """The ranks of each node, in the order of their local ranks."""

    nodes: tuple[tuple[int, ...], ...]

    @classmethod
    def filling(cls, slots: Sequence[int]) -> Self:
        """Gives consecutive ranks to nodes that have these numbers of slots."""
        ranks = itertools.count()
        return cls(tuple(tuple(itertools.islice(ranks, count)) for count in slots))

    def runs(self) -> "RankTable":
        """Splits the nodes so that each has consecutive ranks, as data between nodes must."""
        node_of = {rank: node for node, ranks in enumerate(self.nodes) for rank in ranks}
        runs = itertools.groupby(range(self.size), node_of.get)
        return RankTable(tuple(tuple(ranks) for _, ranks in runs))

    @property
    def size(self) -> int:
        return sum(len(ranks) for ranks in self.nodes)

    def node_of(self, rank: int) -> int:
        return next(node for node, ranks in enumerate(self.nodes) if rank in ranks)

    def position(self, rank: int) -> Position:
        node = self.node_of(rank)
        local_rank = self.nodes[node].index(rank)
        across = [index for index, ranks in enumerate(self.nodes) if local_rank < len(ranks)]
        return Position(
            rank=rank,
            size=self.size,
            local_rank=local_rank,
            local_size=len(self.nodes[node]),
            machine_rank=node,
            machine_size=len(self.nodes),
            cross_rank=across.index(node),
            cross_size=len(across),
        )


def describe_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else [str(rank) for rank in run]
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)
