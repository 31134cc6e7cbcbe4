"""What the collectives need to know about a framework's tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from shoal.runtime import _core

T = TypeVar("T")

# The core takes a NumPy array of these records for one of bfloat16, which NumPy lacks.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


@dataclass(frozen=True)
class Staged(Generic[T]):
    """A copy of a tensor in a form that the core can use, and may overwrite."""

    data: T
    # Names the user's dtype if `data` has another, so that ranks are compared on theirs.
    alias: str | None
    # Converts a result back to the user's dtype and device.
    restore: Callable[[T], T]


class Storage(NamedTuple):
    """The memory that a tensor shares with its views."""

    address: int
    size: int
    can_move: bool


class Framework(Protocol[T]):
    def is_direct(self, tensor: T) -> bool:
        """Whether the core can read and write the tensor where it lies."""

    def stage(self, tensor: T, reducing: bool) -> Staged[T]:
        """Raises TypeError or ValueError for what cannot be sent, or reduced."""

    def for_engine(self, tensor: T, devices: frozenset[str]) -> Any:
        """A torch tensor on the same memory if it lies on such a device, and otherwise None."""

    def from_engine(self, result: Any, like: T) -> T: ...

    def empty_like(self, tensor: T) -> T:
        """Uninitialised memory for the result of a direct tensor."""

    def writer(self, tensor: T, in_place: bool) -> Callable[[T], T]:
        """A function that puts a restored result into the tensor, or into one laid out like it."""

    def wrap(self, gathered: _core.Gathered, like: T) -> T:
        """The gathered rows, without a copy, with the dtype and further dimensions of `like`."""

    def flat(self, tensor: T) -> T:
        """A one-dimensional view of a direct tensor, outside autograd."""

    def dot(self, first: T, second: T) -> float:
        """Of two flat tensors, in float64."""

    def counts(self, values: list[int]) -> T:
        """As int32."""

    def storage(self, tensor: T) -> Storage | None:
        """Of a direct tensor. None if the framework does not tell."""

    def move(self, tensor: T, memory: memoryview) -> None:
        """Makes a storage that can move lie in `memory`, which it keeps alive."""


# The first whose type fits is used.
frameworks: list[tuple[type, Framework[Any]]] = []


def framework_of(tensor: object) -> Framework[Any]:
    for kind, framework in frameworks:
        if isinstance(tensor, kind):
            return framework
    raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")


def dtype_name(data: Any) -> str:
    """Such as "float32". For a direct tensor, that is the core's name for it."""
    return _name_of(data.dtype)


@functools.cache
def _name_of(dtype: object) -> str:
    return "bfloat16" if dtype is BFLOAT16 else str(dtype).removeprefix("torch.")
