"""Samplers that know their place in the epoch, so that a resize neither skips nor repeats data."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, TypeVar

import numpy as np
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import Sampler

from shoal._collectives import session
from shoal._collectives.ops import Sum
from shoal.torch._optimizers.base import Wrapper

T = TypeVar("T")


class ElasticSampler(Sampler[int]):
    """Horovod's: each rank gets an equal part of the samples that are not recorded yet."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Call this at the end of an epoch. At the start, it would undo a restore."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        self.num_replicas, self.rank = session.size(), session.rank()
        self._start = (self.epoch, self.processed_num)

    def __len__(self) -> int:
        return math.ceil(max(0, len(self.dataset) - self._start[1]) / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        (epoch, processed), order = self._start, list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + epoch).shuffle(order)
        padded = itertools.cycle(order[processed:])
        return itertools.islice(padded, self.rank, len(self) * self.num_replicas, self.num_replicas)


class GlobalBatchSampler(Sampler[list[int]]):
    """Fixes the samples of each step, and divides them among whichever ranks are present.

    Give it to a DataLoader as `batch_sampler`, put it into the state, and train through `steps`.
    A rank's share is cut into micro-batches of at most `max_micro_batch` samples.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        max_micro_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        cap = batch_size if max_micro_batch is None else max_micro_batch
        for name, value in {"batch_size": batch_size, "max_micro_batch": cap}.items():
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number above zero, not {value!r}")
        self._dataset = dataset
        self._batch_size = batch_size
        self._cap = cap
        self._shuffle = shuffle
        self._seed = seed
        self._drop_last = drop_last
        self.epoch = 0
        # The samples of this epoch that all ranks together have used.
        self._position = 0
        self._is_padded = False

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._end() / self._batch_size)

    def steps(
        self, loader: Iterable[T], *optimizers: Optimizer | Module
    ) -> Iterator[Iterator[tuple[T, float]]]:
        """Yields the rest of the epoch's steps, and then moves on to the next epoch.

        A step yields this rank's micro-batches from `loader`, each with the weight for its mean
        loss. It may yield none. The optimizers are told how many backward passes to expect.

        For DistributedDataParallel or FSDP, give the model in their place. Every rank then gets as
        many micro-batches as any other, the extra ones with a weight of zero.
        """
        if getattr(loader, "batch_sampler", self) is not self or not getattr(
            loader, "in_order", True
        ):
            raise ValueError(
                "the loader must have this sampler as its batch_sampler, and keep order"
            )
        models = [each for each in optimizers if isinstance(each, Module)]
        others = [each for each in optimizers if not isinstance(each, Module)]
        wrappers, sums = _distributed(others) if others or not models else ([], False)
        self._is_padded = bool(models)
        scale, batches = 1 if sums else session.size(), iter(loader)

        def micro_batches(pieces: list[range], start: int, end: int) -> Iterator[tuple[T, float]]:
            for left in range(len(pieces), 0, -1) or [0]:
                _announce(left, wrappers, models)
                if left:
                    yield next(batches), scale * len(pieces[-left]) / (end - start)
            self._position = end

        for start, end, pieces in self._plan():
            for each in wrappers:
                each._expect_micro_batches(len(pieces), end - start < session.size())
            yield micro_batches(pieces, start, end)
            if self._position != end:
                raise RuntimeError("every micro-batch of a step must be used before the next step")
        self.epoch, self._position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self._position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self._position = state_dict["epoch"], state_dict["position"]

    def __len__(self) -> int:
        return sum(len(pieces) for _, _, pieces in self._plan())

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's micro-batches from here on. Reading ahead does not move the position."""
        count = len(self._dataset)
        # NumPy promises that this older generator's stream never changes.
        generator = np.random.RandomState([self._seed % 2**32, self.epoch])
        order = generator.permutation(count) if self._shuffle else np.arange(count)
        return (
            order[piece.start : piece.stop].tolist() or [int(order[start])]
            for start, _, pieces in self._plan()
            for piece in pieces
        )

    def _end(self) -> int:
        count = len(self._dataset)
        return count - count % self._batch_size if self._drop_last else count

    def _plan(self) -> Iterator[tuple[int, int, list[range]]]:
        rank, size, last = session.rank(), session.size(), self._end()
        for start in range(self._position, last, self._batch_size):
            end = min(start + self._batch_size, last)
            share = _part(range(start, end), rank, size)
            largest = math.ceil((end - start) / size) if self._is_padded else len(share)
            count = math.ceil(largest / self._cap)
            yield start, end, [_part(share, index, count) for index in range(count)]


def _distributed(optimizers: Sequence[Optimizer]) -> tuple[list[Wrapper], bool]:
    """And whether they sum their gradients, not average them."""
    wrappers = [each for each in optimizers if isinstance(each, Wrapper)]
    if len(wrappers) < len(optimizers):
        raise ValueError(
            "the optimizer must be one that DistributedOptimizer or its kin returned; "
            "with DistributedDataParallel or FSDP, give the model instead"
        )
    sums = {getattr(each._strategy, "op", None) == Sum for each in wrappers}
    if len(sums) != 1:
        raise ValueError("steps needs the distributed optimizers, all with the same op")
    return wrappers, sums.pop()


def _announce(left: int, wrappers: list[Wrapper], models: list[Module]) -> None:
    for each in wrappers:
        each._note_micro_batches_left(left)
    for model in models:
        if hasattr(model, "require_backward_grad_sync"):
            vars(model)["require_backward_grad_sync"] = left == 1


def _part(whole: range, index: int, count: int) -> range:
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]
