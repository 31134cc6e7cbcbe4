"""What a worker sends to each kind of table, and what it takes back."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from shoal._collectives import handles
from shoal._collectives.ops import Max, Reducing
from shoal._collectives.team import Team
from shoal._tables import servers
from shoal._tables.servers import Array
from shoal.runtime import _core
from shoal.runtime.protocol.tables import Method, Rule, Spec
from shoal.torch.ps._dense import Blocks
from shoal.torch.ps._embedding import Embedding, take_gradients
from shoal.torch.ps._rows import Push, Rows, merge


class Feed(ABC):
    spec: Spec
    rule: Callable[[], Rule]

    @abstractmethod
    def take(self, workers: int) -> Rows:
        """What this worker has to push since the last call, for a job of so many."""

    def take_together(self, team: Team) -> Push:
        """For one update by all of the team."""
        return Push(self.spec, self.take(len(team.ranks)), self.rule())

    def merge(self, parts: Sequence[Rows]) -> Rows:
        """The oldest that have been taken, for the next push."""
        return merge(self.spec, parts)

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
    """An update leaves out the parameters that have no gradient, and does not count for them."""

    def __init__(
        self, blocks: Blocks, rule: Callable[[], Rule], clock: Tensor, missed: list[int]
    ) -> None:
        """`missed` has, for each parameter, how many of the clock's steps have left it out."""
        super().__init__(blocks, rule)
        self._clock, self._missed = clock, missed
        # Which parameters had a gradient, in each step that is not pushed yet and in the push.
        self._unpushed: deque[list[bool]] = deque()
        self._used: list[bool] = []

    def take(self, workers: int) -> Rows:
        if self.blocks.was_overwritten():
            self.publish()
        gradients = [each.grad for each in self.blocks.tensors]
        self._unpushed.append([each is not None for each in gradients])
        return Rows(self.blocks.batch, self.blocks.pack(gradients))

    def take_together(self, team: Team) -> Push:
        push = super().take_together(team)
        own = torch.tensor(self._unpushed.popleft(), device="cpu")
        handle = team.allreduce(own, Reducing(Max), f"who has {self.spec.name}", True, False)

        def split(rows: Rows, rule: Rule) -> list[tuple[Rows, Rule]]:
            self._note_used(handles.wait(handle).tolist(), 1)
            return self._split(rows, rule)

        return push._replace(split=split)

    def merge(self, parts: Sequence[Rows]) -> Rows:
        steps = [self._unpushed.popleft() for _ in parts]
        self._note_used(list(map(any, zip(*steps, strict=True))), len(parts))
        return super().merge(parts)

    def start(self, rows: Rows | None) -> tuple[int, Array | None]:
        if rows is None or self._is_regular():
            return super().start(rows)
        tables, parts = servers.current(), self._split(rows, self.rule())
        updates = [tables.start("update", self.spec, *part, rule) for part, rule in parts]
        pull, into = super().start(None)
        return handles.group([*updates, pull]), into

    def forget(self) -> None:
        self._unpushed.clear()

    def _note_used(self, used: list[bool], steps: int) -> None:
        self._used = used
        for index, is_used in enumerate(used):
            self._missed[index] += 0 if is_used else steps

    def _is_regular(self) -> bool:
        return not any(self._missed)

    def _split(self, rows: Rows, rule: Rule) -> list[tuple[Rows, Rule]]:
        """Into an update for each number of steps that a parameter has had."""
        if self._is_regular():
            return [(rows, rule)]
        shares = 1 - np.array(self._missed) / float(self._clock)
        # SGD only tells its first step, which has no dampening, from the others.
        most = 2 if rule.method == Method.SGD else None
        counts = np.clip(np.rint(rule.step * shares), 1, most) * self._used
        by_value, parts = self.blocks.spread(counts, rows.batch), []
        for count in np.unique(counts[counts > 0]).tolist():
            is_chosen = by_value == count
            is_wanted = is_chosen.any(axis=1)
            batch = servers.current().sort(self.spec, rows.batch.ids[is_wanted])
            gaps = np.full(self.spec.row_bytes // 4, _core.TABLE_GAP, np.uint32).view(
                self.spec.dtype
            )
            values = np.empty((len(batch.ids), self.spec.width), self.spec.dtype)
            values[batch.places] = np.where(is_chosen[is_wanted], rows.values[is_wanted], gaps)
            second = 0.0 if most and count == 1 else rule.second
            parts.append((Rows(batch, values), rule._replace(step=count, second=second)))
        return parts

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
