"""What a worker sends to each kind of table, and what it takes back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal._common import handles
from shoal._tables import servers
from shoal._tables.servers import Array
from shoal.runtime.tables.messages import Rule, Spec
from shoal.torch.ps._dense import Blocks
from shoal.torch.ps._embedding import Embedding, take_gradients
from shoal.torch.ps._rows import Rows


class Feed(ABC):
    spec: Spec
    rule: Callable[[], Rule]

    @abstractmethod
    def take(self, workers: int) -> Rows:
        """What this worker has to push since the last call, for a job of so many."""

    def blank(self) -> Array | None:
        """Room for the table's values, if the worker keeps a copy of them."""
        return None

    def receive(self, rows: Array, unsent: Sequence[Rows]) -> None:  # noqa: B027
        """`unsent` has been taken, but is not in those rows yet."""

    def publish(self) -> None:  # noqa: B027
        """Overwrites the table with the worker's copy."""

    def forget(self) -> None:  # noqa: B027
        pass

    def start(self, rows: Rows | None) -> tuple[int, Array | None]:
        """A push, or with None only a pull. Returns its handle, and where the values will be."""
        if rows is None:
            return handles.group([]), None
        into = self.blank()
        return servers.current().start("update", self.spec, *rows, self.rule(), into), into


class SparseGradients(Feed):
    def __init__(self, embeddings: list[Embedding], rule: Callable[[], Rule]) -> None:
        self.spec, self.rule = embeddings[0]._spec, rule
        self.embeddings = embeddings

    def take(self, workers: int) -> Rows:
        return take_gradients(self.embeddings)


class _Copied(Feed):
    def __init__(self, blocks: Blocks, rule: Callable[[], Rule] = Rule) -> None:
        self.spec, self.rule = blocks.spec, rule
        self.blocks = blocks

    def blank(self) -> Array:
        return self.blocks.blank()

    def start(self, rows: Rows | None) -> tuple[int, Array | None]:
        if rows is not None:
            return super().start(rows)
        into = self.blank()
        return servers.current().start("read", self.spec, self.blocks.batch, into=into), into

    def publish(self) -> None:
        self.blocks.was_overwritten()
        rows = self.blocks.pack(self.blocks.tensors)
        handles.wait(servers.current().start("write", self.spec, self.blocks.batch, rows))


class DenseGradients(_Copied):
    def take(self, workers: int) -> Rows:
        if self.blocks.was_overwritten():
            self.publish()
        return Rows(
            self.blocks.batch, self.blocks.pack([each.grad for each in self.blocks.tensors])
        )

    def receive(self, rows: Array, unsent: Sequence[Rows]) -> None:
        self.blocks.unpack(rows)
        self.blocks.was_overwritten()


class Changes(_Copied):
    """For values that the worker changes itself. The servers average all changes, or sum them."""

    def __init__(self, blocks: Blocks, are_summed: Sequence[bool]) -> None:
        super().__init__(blocks)
        self._are_summed = are_summed
        # The values when changes were last taken, moved by what has been received since.
        self._base: Array | None = None
        self._known_shares: Array | None = None

    def take(self, workers: int) -> Rows:
        base, self._base = self._base, self.blocks.pack(self.blocks.tensors)
        change = np.zeros_like(self._base) if base is None else self._base - base
        return Rows(self.blocks.batch, change * self._shares(workers))

    def receive(self, rows: Array, unsent: Sequence[Rows]) -> None:
        base = sum((each.values for each in unsent), rows)
        newer = 0 if self._base is None else self.blocks.pack(self.blocks.tensors) - self._base
        self.blocks.unpack(base + newer)
        # Read back, since a tensor of a narrower dtype has rounded it.
        self._base = self.blocks.pack(self.blocks.tensors) - newer

    def publish(self) -> None:
        super().publish()
        self.forget()

    def forget(self) -> None:
        self._base = self._known_shares = None

    def _shares(self, workers: int) -> Array | float:
        """What each value's change counts for."""
        if not any(self._are_summed):
            return 1 / workers
        if self._known_shares is None:
            shares = [1.0 if each else 1 / workers for each in self._are_summed]
            self._known_shares = self.blocks.pack(
                torch.tensor(shares, dtype=torch.float64).unbind()
            )
        return self._known_shares


def changes_of(name: str, tensors: Sequence[Tensor], are_summed: Sequence[bool]) -> Changes:
    is_double = any(
        each.dtype not in (torch.float32, torch.float16, torch.bfloat16) for each in tensors
    )
    return Changes(Blocks(name, tensors, is_double), are_summed)
