"""Decentralized least squares. Each rank has its own rows, and all reach the central solution.

    launch -np 8 python examples/least_squares.py

The data is generated. Plain gossip with a fixed step stops short of that solution, since each
rank's gradient there is not zero. These three methods correct for that.
"""

import argparse
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import shoal.numpy as bf

Vector = NDArray[np.float64]
Gradient = Callable[[Vector], Vector]

ROWS, COLUMNS = 40, 5


def exact_diffusion(gradient: Gradient, rate: float, rounds: int) -> Vector:
    """Needs symmetric weights, and mixes only half-way so that their eigenvalues are positive."""
    bf.set_topology(bf.MeshGrid2DGraph(bf.size()), is_weighted=True)
    x, last_adapted = np.zeros((2, COLUMNS))
    for _ in range(rounds):
        adapted = x - rate * gradient(x)
        corrected = adapted + x - last_adapted
        x, last_adapted = (corrected + bf.neighbor_allreduce(corrected)) / 2, adapted
    return np.asarray(x)


def gradient_tracking(gradient: Gradient, rate: float, rounds: int) -> Vector:
    """Each rank steps along a running estimate of the mean gradient."""
    bf.set_topology(bf.ExponentialTwoGraph(bf.size()))
    x = np.zeros(COLUMNS)
    tracked = last_gradient = gradient(x)
    for _ in range(rounds):
        handle = bf.neighbor_allreduce_nonblocking(tracked, name="tracked")
        x = bf.neighbor_allreduce(x - rate * tracked, name="x")
        new_gradient = gradient(x)
        tracked, last_gradient = bf.wait(handle) + new_gradient - last_gradient, new_gradient
    return x


def push_diging(gradient: Gradient, rate: float, rounds: int) -> Vector:
    """Gradient tracking by push-sum, which works on a directed graph whose degrees differ."""
    graph = bf.RingGraph(bf.size(), connect_style=2)
    graph.add_edges_from((0, rank) for rank in range(bf.size()))
    bf.set_topology(graph)
    share = 1 / (len(bf.out_neighbor_ranks()) + 1)
    weights = dict.fromkeys(bf.out_neighbor_ranks(), share)
    window = np.zeros((2, COLUMNS))
    scaled_x, tracked = window
    x = np.zeros(COLUMNS)
    tracked[:] = last_gradient = gradient(x)
    bf.win_create(window, "push", zero_init=True)
    bf.turn_on_win_ops_with_associated_p()
    for _ in range(rounds):
        scaled_x -= rate * tracked
        bf.win_accumulate(window, "push", share, weights, require_mutex=True)
        bf.barrier()
        bf.win_update_then_collect("push")
        x = scaled_x / bf.win_associated_p("push")
        new_gradient = gradient(x)
        tracked += new_gradient - last_gradient
        last_gradient = new_gradient
    bf.win_free("push")
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve least squares without a centre.")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=0.03)
    options = parser.parse_args()

    bf.init()
    generator = np.random.default_rng(bf.rank())
    rows = generator.normal(size=(ROWS, COLUMNS))
    targets = rows @ np.arange(COLUMNS) + generator.normal(size=ROWS)
    central = np.linalg.lstsq(bf.allgather(rows), bf.allgather(targets), rcond=None)[0]

    def gradient(x: Vector) -> Vector:
        return np.asarray(rows.T @ (rows @ x - targets) / ROWS)

    for method in (exact_diffusion, gradient_tracking, push_diging):
        x = method(gradient, options.rate, options.rounds)
        error = bf.allreduce(np.abs(x - central), op=bf.Max).max()
        if bf.rank() == 0:
            print(f"{method.__name__}: error {error:.1e} from the central solution")


if __name__ == "__main__":
    main()
