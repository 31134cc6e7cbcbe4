"""Measures the way from rank 0 to each other rank, for `shoal doctor`."""

import statistics
import time

import numpy as np

import shoal.numpy as shoal
from shoal._collectives import handles
from shoal._collectives.team import Team

_SIZES = (1 << 20, 8 << 20, 32 << 20)
# A slow link is not given the larger sizes.
_ENOUGH_SECONDS = 0.2
_TRIPS = 9


def _trip(team: Team, peer: int, size: int) -> float:
    """Seconds for rank 0's bytes to go there, and for one to come back."""
    data, receipt, started = np.zeros(size, np.uint8), np.zeros(1, np.uint8), time.perf_counter()
    for sender, recipient, array in ((0, peer, data), (peer, 0, receipt)):
        sent = {recipient: array} if shoal.rank() == sender else {}
        handles.wait_for_all(
            team.exchange(sent, {sender: array} if shoal.rank() == recipient else {})
        )
    return time.perf_counter() - started


def main() -> None:
    shoal.init()
    team = Team(range(shoal.size()), "links")
    for peer in range(1, shoal.size()):
        trip = statistics.median(_trip(team, peer, 1) for _ in range(_TRIPS))
        for size in _SIZES:
            if (seconds := shoal.broadcast_object(_trip(team, peer, size))) > _ENOUGH_SECONDS:
                break
        if shoal.rank() == 0:
            print("link", peer, size / seconds, trip)


if __name__ == "__main__":
    main()
