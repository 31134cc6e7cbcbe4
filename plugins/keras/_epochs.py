"""Lets `fit` begin in the middle of an epoch, and feeds it batches that no resize changes."""

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

import keras
import numpy as np
from keras.src.trainers.epoch_iterator import EpochIterator

from shoal._collectives import session
from shoal._data.samplers import GlobalBatchSampler


class GlobalBatchDataset(keras.utils.PyDataset):
    """Fixes the samples of each step, and divides them among whichever ranks are present.

    `data` is `(x, y)` or `(x, y, sample_weight)`, of arrays or structures of them. Or it is a
    function that returns such a batch for a list of indices below `length`. The order is that of
    GlobalBatchSampler, and the samples' weights make up for unequal shares.
    """

    def __init__(
        self,
        data: tuple[Any, ...] | Callable[[list[int]], tuple[Any, ...]],
        batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        length: int | None = None,
    ) -> None:
        super().__init__()
        self._data = data
        self._sampler = GlobalBatchSampler(
            range(_length(data, length)), batch_size, None, shuffle, seed, drop_last
        )
        # That of the next pass over it. UpdateEpochStateCallback sets it.
        self.epoch = 0
        self._start = 0, 0

    def __len__(self) -> int:
        return self._sampler.steps_per_epoch

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        epoch, first = self._start
        samples = self._sampler._global_batch(epoch, (first + index) % len(self))
        rank, size, count = session.rank(), session.size(), len(samples)
        own = samples[count * rank // size : count * (rank + 1) // size]
        data, indices = self._data, own or samples[:1]
        x, y, weights = keras.utils.unpack_x_y_sample_weight(
            data(indices)
            if callable(data)
            else keras.tree.map_structure(lambda a: a[indices], data)
        )
        weights = np.ones(len(indices), keras.config.floatx()) if weights is None else weights
        return (
            x,
            y,
            keras.tree.map_structure(lambda each: each * (size * len(own) / count), weights),
        )


def _length(data: Any, length: int | None) -> int:
    if callable(data):
        if length is None:
            raise ValueError("give the number of samples as length")
        return length
    arrays = keras.tree.flatten(data)
    if not (
        type(data) is tuple and len(data) in (2, 3) and all(isinstance(a, Sized) for a in arrays)
    ):
        raise TypeError("data must be (x, y), (x, y, sample_weight), or a function")
    if len(lengths := set(map(len, arrays))) != 1:
        raise ValueError(f"the arrays have different lengths: {sorted(lengths)}")
    return lengths.pop()


# Iterators are numbered as they are made. A plan is for the last one before it, which is that of
# `fit`, and not for one that a later callback makes in order to predict.
_made = itertools.count()
_plan: dict[str, int] = {}
_stock_init, _stock = EpochIterator.__init__, EpochIterator._enumerate_iterator


def plan_next_epoch(**start: int) -> None:
    """With the `epoch` for a GlobalBatchDataset, or the `batch` at which to begin."""
    _plan.update(start, before=next(_made))


def drop_plan() -> None:
    _plan.clear()


def _init(self: Any, *arguments: Any, **options: Any) -> None:
    _stock_init(self, *arguments, **options)
    self._shoal_number = next(_made)


def _enumerate(self: Any) -> Iterator[tuple[int, int, Any]]:
    start = dict(_plan) if self._shoal_number < _plan.get("before", 0) else {}
    if start:
        drop_plan()
    skipped = start.get("batch", 0)
    # Keras cannot end an epoch that has had no step.
    skipped = min(skipped, (self.num_batches or skipped) - 1) if skipped else 0
    skipped -= skipped % self.steps_per_execution
    # With `steps_per_epoch`, the data does not begin anew with each epoch.
    drops = not self.steps_per_epoch
    if isinstance(dataset := getattr(self.data_adapter, "py_dataset", None), GlobalBatchDataset):
        if self.steps_per_epoch:
            raise ValueError("a GlobalBatchDataset has its own length; leave steps_per_epoch out")
        dataset.epoch = start.get("epoch", dataset.epoch)
        dataset._start = dataset.epoch, skipped
        self.data_adapter.shuffle = drops = False
    for begin, end, batches in _stock(self):
        if end >= skipped:
            yield begin, end, batches
        elif drops:  # On JAX, the batches of one execution come stacked.
            is_stacked = keras.backend.backend() == "jax"
            for _ in itertools.islice(batches, 1 if is_stacked else self.steps_per_execution):
                pass
    if isinstance(dataset, GlobalBatchDataset):
        dataset.epoch += 1


EpochIterator.__init__, EpochIterator._enumerate_iterator = _init, _enumerate
