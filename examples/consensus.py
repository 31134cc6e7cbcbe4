"""Average consensus: ranks that talk only to their neighbours all find the mean of their values.

launch -np 8 python examples/consensus.py
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import shoal.numpy as bf

Vector = NDArray[np.float64]

TOLERANCE = 1e-9
MOST_ROUNDS = 10_000


def over_the_topology(x: Vector) -> Callable[[], Vector]:
    """Each round averages with all neighbours."""

    def step() -> Vector:
        x[:] = bf.neighbor_allreduce(x)
        return x

    return step


def one_peer_at_a_time(x: Vector) -> Callable[[], Vector]:
    """Exact after log2(n) rounds, if n is a power of two."""
    schedule = bf.GetDynamicOnePeerSendRecvRanks(bf.ExponentialTwoGraph(bf.size()), bf.rank())

    def step() -> Vector:
        destinations, sources = next(schedule)
        share = 1 / (len(sources) + 1)
        x[:] = bf.neighbor_allreduce(x, share, dict.fromkeys(sources, share), destinations)
        return x

    return step


def push_sum(x: Vector) -> Callable[[], Vector]:
    """One-sided: a rank gives away shares of its value and of a weight p, and waits for nobody."""
    bf.win_create(x, "x", zero_init=True)
    bf.turn_on_win_ops_with_associated_p()
    share = 1 / (len(bf.out_neighbor_ranks()) + 1)

    def step() -> Vector:
        weights = dict.fromkeys(bf.out_neighbor_ranks(), share)
        bf.win_accumulate(x, "x", share, weights, require_mutex=True)
        bf.win_update_then_collect("x")
        return x / bf.win_associated_p("x")

    return step


def main() -> None:
    bf.init()
    own = np.random.default_rng(bf.rank()).normal(size=1000)
    mean = bf.allreduce(own)  # Only to measure against.
    for method in (over_the_topology, one_peer_at_a_time, push_sum):
        step, rounds, error = method(own.copy()), 0, np.inf
        while error > TOLERANCE and rounds < MOST_ROUNDS:
            error = bf.allreduce(np.abs(step() - mean), op=bf.Max).max()
            rounds += 1
        if bf.rank() == 0:
            print(f"{method.__name__}: error {error:.1e} after {rounds} rounds")


if __name__ == "__main__":
    main()
