"""The reduction operations, with Horovod's numbers."""

import warnings
from typing import NamedTuple

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5


class Reducing(NamedTuple):
    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0


def resolve_op(average: bool | None, op: int | None, stacklevel: int = 3) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("give either op or average, not both")
    if average not in (True, False):
        raise TypeError(f"average must be True or False, not {average!r}; pass name= by keyword")
    warnings.warn("use op=Average or op=Sum in place of average=", DeprecationWarning, stacklevel)
    return Average if average else Sum
