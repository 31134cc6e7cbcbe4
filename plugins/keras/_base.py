"""What differs between Keras's backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from shoal._collectives import session
from shoal.numpy._leaves import Collective


class Held(Protocol):
    """The values that some variables had."""

    def is_whole(self, is_script_paused: bool) -> bool: ...
    def values(self) -> list[Any]: ...


class Backend(ABC):
    # Has `rank`, `size` and their kin.
    facts: Any = session
    # Whether a step with a collective in it can be compiled by XLA.
    allows_xla = True

    @abstractmethod
    def reduce(self, collective: Collective, tensors: dict[str, Any]) -> dict[str, Any]:
        """An allreduce within a training step, which may be being traced. It may overwrite them."""

    @abstractmethod
    def hold(self, variables: Sequence[Any]) -> Held:
        """Raises if a fault has cut their computation short."""

    def mend(self, variables: Sequence[Any]) -> None:  # noqa: B027
        """Gives some value to those that a failed step has left with none."""
