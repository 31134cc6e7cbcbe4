"""Deals a step's micro-batches to any number of ranks. This is pure logic.

A framework's result depends on how a step is cut into micro-batches. So they stay those of the size
that the job started at, and only the rank that runs each one changes.
"""

from typing import NamedTuple


class Pass(NamedTuple):
    """One forward and backward."""

    # Within the step. The starting rank `r` had number `position * start_size + r`.
    number: int
    # What makes the mean over the present ranks equal the mean over the starting ones. It is zero
    # for a filler, which runs only because a model's forward may hold collectives.
    weight: float


def deal(positions: int, start_size: int, size: int, rank: int) -> list[list[Pass]]:
    """This rank's passes at each of a step's positions, of which each starting rank had so many.

    All ranks have equally many at each position, and at least one at the last.
    """
    total = positions * start_size
    passes = [
        Pass(number % total, size / start_size if number < total else 0.0)
        for number in range(rank, -(-total // size) * size, size)
    ]
    ends = [len(passes) * position // positions for position in range(positions + 1)]
    return [passes[ends[position] : ends[position + 1]] for position in range(positions)]
