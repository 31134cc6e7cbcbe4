"""Collectives that complete a topology of which each rank knows only one direction."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._decentralized.graphs import require

__all__ = ["InferDestinationFromSourceRanks", "InferSourceFromDestinationRanks"]


def InferSourceFromDestinationRanks(
    dst_ranks: Iterable[int], construct_adjacency_matrix: bool = False
) -> Any:
    """The ranks that named this one, ascending. With the flag, also a weight matrix."""
    return _invert(dst_ranks, construct_adjacency_matrix, names_receivers=True)


def InferDestinationFromSourceRanks(
    src_ranks: Iterable[int], construct_adjacency_matrix: bool = False
) -> Any:
    """The mirror image of `InferSourceFromDestinationRanks`."""
    return _invert(src_ranks, construct_adjacency_matrix, names_receivers=False)


def _invert(named: Iterable[int], with_matrix: bool, names_receivers: bool) -> Any:
    size, everyone = session.size(), allgather_object(list(named), "topology inference")
    # Checked after the exchange, so that every rank raises and none is left waiting.
    for rank, peers in enumerate(everyone):
        are_ranks = all(isinstance(peer, numbers.Integral) and 0 <= peer < size for peer in peers)
        require(
            are_ranks and len({rank, *peers}) == len(peers) + 1,
            f"rank {rank} named {peers}, but must name other ranks below {size}, each once",
        )
    found = [rank for rank, peers in enumerate(everyone) if session.rank() in peers]
    if not with_matrix:
        return found
    matrix = np.eye(size)
    for rank, peers in enumerate(everyone):
        (matrix if names_receivers else matrix.T)[rank, list(map(int, peers))] = 1
    return found, matrix / matrix.sum(axis=0)
