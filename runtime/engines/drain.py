"""A rank that leaves has often finished a transfer that is still arriving at its peers.

Their end of the generation waits for that, for as long as it gets on.
"""

import time
from collections.abc import Callable

# Seconds between looks, since a worker's engine does not say when it has finished.
DRAIN_PAUSE = 0.002
_STUCK_SECONDS = 10.0


class Drain:
    def __init__(self, progress: Callable[[], object]) -> None:
        """`progress` returns something else whenever the transfer has got on."""
        self._progress = progress
        self._seen, self._seen_at = progress(), time.monotonic()

    def is_stuck(self) -> bool:
        if (latest := self._progress()) != self._seen:
            self._seen, self._seen_at = latest, time.monotonic()
        return time.monotonic() - self._seen_at >= _STUCK_SECONDS
