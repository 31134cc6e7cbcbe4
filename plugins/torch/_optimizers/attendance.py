"""Finds the gradients that no rank has, with one small request that travels beside them."""

from collections.abc import Sequence

import torch

from shoal._collectives import session
from shoal._collectives.ops import Max
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal.torch._tensors import collectives

# The ranks' highest mark counts. A rank in `join()` adds zeros, and so has no gradient.
ABSENT, PRESENT, UNDECIDED = range(3)


class Roll:
    """A rank calls it before it sends its last gradient, so the answer is in by the time that is.

    A rank that has every gradient can do so during backward. There a frozen parameter is undecided,
    since it may thaw before the step.
    """

    def __init__(self, name: str, among: ProcessSet, marks: Sequence[int]) -> None:
        self._marks = data = bytearray(marks)
        if among is global_process_set:  # Past any engine, where it would take a turn.
            handle = session.queue.allreduce(data, data, Max, 1.0, 1.0, name, None, None, False)
        else:
            view = torch.frombuffer(data, dtype=torch.uint8)
            handle = collectives.allreduce_async_(view, None, name, Max, process_set=among)
        self._handle: int = handle

    @property
    def is_open(self) -> bool:
        """Not once it has been answered, or lost with its generation."""
        return session.queue.knows(self._handle)

    def answer(self) -> bytearray:
        session.queue.wait(self._handle)
        return self._marks
