"""Lets a script say that a rank will keep the others waiting."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator

from shoal._collectives import session
from shoal.runtime.protocol.inspection import Delay

_limits: list[float] = []
_changes = itertools.count(1)
_lock = threading.Lock()


@contextlib.contextmanager
def expect_delay(seconds: float | None = None) -> Iterator[None]:
    """Inside it, this rank may keep the others waiting for that long, or with None for any time.

    It takes the place of `--hang-timeout`. It is not collective, and may be nested.
    """
    if seconds is not None and not seconds > 0:
        raise ValueError(f"seconds must be above zero, or None for no limit, not {seconds!r}")
    limit, daemon = float(seconds or math.inf), session.commits()
    try:
        with _lock:
            _limits.append(limit)
            daemon.tell(Delay(max(_limits), next(_changes)))
        yield
    finally:
        with _lock:
            _limits.remove(limit)
            daemon.tell(Delay(max(_limits, default=0), next(_changes)))
