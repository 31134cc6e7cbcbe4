"""A part of the model, with its shared weights, and the round in which it travels.

A round changes the local weights by the outer step, and takes back only what this replica really
sent. So whatever it has not sent stays in them, and goes with the next round: the steps taken
meanwhile, the codec's remainder, or all of a round that a fault has cut short.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shoal._collectives.background import Task
from shoal._collectives.codecs import Bytes, Floats
from shoal._collectives.islands import Mean
from shoal.torch._diloco.settings import Settings


class Outcome(NamedTuple):
    """Of a round. It is the same on all ranks."""

    mean: Mean
    # If so, the shared weights become the replicas' mean, with no outer optimizer.
    is_merge: bool


@dataclass
class Round:
    task: Task[Mean]
    began_at: int
    is_merge: bool
    # None if this replica has had nothing to send.
    sent: Bytes | None
    samples: float


class Fragment:
    def __init__(self, parameters: Sequence[Tensor], settings: Settings) -> None:
        self.parameters, self._settings = parameters, settings
        self.count = sum(each.numel() for each in parameters)
        # Both are empty until training begins.
        self.shared: Floats = np.empty(0, np.float32)
        self.momentum: Floats = np.empty(0, np.float32)
        # The rounds that are in the shared weights. The last is kept for a rank that missed it.
        self.version = 0
        self.last: Outcome | None = None
        self.round: Round | None = None
        # In this generation.
        self.rounds_begun = 0
        # This rank's, since the last round began.
        self.samples = 0.0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"round": None}

    def adopt(self, shared: Floats, momentum: Floats, version: int) -> None:
        self.shared, self.momentum, self.version, self.last = shared, momentum, version, None

    def local(self) -> Floats:
        """A copy of this replica's weights."""
        flat = np.empty(self.count, np.float32)
        for parameter, part in self.parts(flat):
            part.copy_(parameter.detach())
        return flat

    def set_local(self, flat: Floats) -> None:
        for parameter, part in self.parts(flat):
            parameter.detach().copy_(part)

    def parts(self, flat: Floats) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, with a view of its part."""
        views = torch.from_numpy(flat).split([each.numel() for each in self.parameters])
        return ((p, view.view(p.shape)) for p, view in zip(self.parameters, views, strict=True))

    def encode_progress(self) -> Bytes:
        """The outer gradient."""
        local = self.local()
        return self._settings.codec.encode(np.subtract(self.shared, local, out=local))

    def step_shared(self, outcome: Outcome) -> Floats:
        """Nesterov's step, which it returns. NumPy rounds each operation alike on any processor."""
        step = outcome.mean.decode(np.empty(self.count, np.float32))
        if (decay := np.float32(self._settings.outer_momentum)) and not outcome.is_merge:
            self.momentum *= decay
            self.momentum += step
            step += decay * self.momentum
        step *= np.float32(-1 if outcome.is_merge else -self._settings.outer_lr)
        self.shared += step
        self.version, self.last = self.version + 1, outcome
        return step

    def apply(self, outcome: Outcome) -> None:
        change, ended, self.round = self.step_shared(outcome), self.round, None
        if ended and ended.sent is not None:
            self._settings.codec.decode(ended.sent, change, adds=True)
        for parameter, part in self.parts(change):
            parameter.detach().add_(part.to(parameter.device))

    def drop_round(self) -> None:
        self.samples += self.round.samples if self.round else 0
        self.round = None


def divide(parameters: Sequence[Tensor], settings: Settings) -> list[Fragment]:
    """Into about equal sizes. Like layers take turns, so each fragment spans the model's depth."""
    groups: list[list[Tensor]] = [[] for _ in range(settings.fragments)]
    sizes = [0] * len(groups)
    for parameter in sorted(parameters, key=lambda each: -each.numel()):
        smallest = sizes.index(min(sizes))
        groups[smallest].append(parameter)
        sizes[smallest] += parameter.numel()
    return [Fragment(each, settings) for each in groups]
