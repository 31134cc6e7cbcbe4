"""Checks the ranks and weights that users give."""

import math
import numbers
from collections.abc import Container, Iterable, Mapping
from typing import Any

Weights = dict[int, float]
# A list stands for a weight of 1 on each.
Peers = Mapping[int, float] | Iterable[int]


def read_weights(given: Any, what: str, allowed: Container[int], kind: str) -> Weights:
    """From a dict, or from ranks alone. `kind` says in words what is `allowed`."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, Iterable) and not isinstance(given, str):
        pairs = [(peer, 1.0) for peer in given]
    else:
        raise ValueError(f"{what} must be a dict or a list, not {type(given).__name__}")
    weights = {}
    for peer, weight in pairs:
        if not hasattr(peer, "__index__") or int(peer) not in allowed:
            raise ValueError(f"{what} has {peer!r}, which is not {kind}")
        if int(peer) in weights:
            raise ValueError(f"{what} has {peer} twice")
        weights[int(peer)] = read_weight(weight, what)
    return weights


def read_weight(weight: Any, what: str) -> float:
    is_number = isinstance(weight, numbers.Real) or getattr(weight, "shape", None) == ()
    if not is_number or not math.isfinite(weight):
        raise ValueError(f"{what} has the weight {weight!r}, which is not a finite number")
    return float(weight)


def require_pair(self_weight: Any, others: Any, what: str) -> None:
    """BlueFog insists on these types, and scripts' tests expect it."""
    if self_weight is None or others is None:
        raise ValueError(f"give self_weight and {what} together, or neither")
    if not isinstance(self_weight, float) or not math.isfinite(self_weight):
        raise ValueError(f"self_weight must be a finite float, not {self_weight!r}")
    if not isinstance(others, Mapping):
        raise ValueError(f"{what} must be a dict, not {type(others).__name__}")


def either(new: Any, old: Any, what: str) -> Any:
    if new is not None and old is not None:
        raise ValueError(f"{what} are given under both their current and their older name")
    return old if new is None else new
