"""A barrier whose name a stall warning shows."""

from typing import Any

import numpy as np

from shoal._collectives import session
from shoal._collectives.ops import Sum


def meet(name: str, blocking: bool = True) -> Any:
    """Returns how many ranks came. One in `join()` lets the others pass, but does not count."""
    count = np.ones((), np.int64)
    return session.queue.allreduce(count, count, Sum, 1.0, 1.0, name, None, None, blocking)
