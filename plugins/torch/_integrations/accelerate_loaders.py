"""Makes Accelerate's prepared loaders follow a resize, and lets a state keep their position."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, IterableDatasetShard
from torch.utils.data import IterableDataset

from shoal._collectives import session
from shoal._elastic import loop
from shoal.torch._integrations.orders import Order
from shoal.torch.elastic.state import _InCommit, get_handler_registry

_Iterate = Callable[[Any], Iterator[Any]]


def follow_job() -> None:
    iterate: _Iterate = DataLoaderShard.__iter__

    def iterate_at_this_size(loader: Any) -> Iterator[Any]:
        if not loop.has_begun():
            return iterate(loader)
        if (shard := _shard_of(loader, is_needed=session.size() > 1)) is not None:
            shard.num_processes, shard.process_index = session.size(), session.rank()
        position = vars(loader).get("_shoal_position")
        return position.follow(iterate) if position else iterate(loader)

    DataLoaderShard.__iter__ = iterate_at_this_size
    get_handler_registry().insert(0, (DataLoaderShard, _LoaderHandler))


def unsharded(loader: Any) -> Any:
    """A prepared loader's batch sampler, as the script made it."""
    batches = loader.batch_sampler
    return batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches


def _shard_of(loader: Any, is_needed: bool) -> Any:
    """What knows the rank, if anything does. A loader prepared for one rank has no such thing."""
    if isinstance(loader.dataset, IterableDatasetShard):
        return loader.dataset
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            "this stream is split among the ranks once and for all; prepare it with "
            "dispatch_batches=True, or use elastic.GlobalBatchStream"
        )
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    inner = outer = getattr(loader, name)
    while inner is not None and not isinstance(inner, BatchSamplerShard):
        inner = getattr(inner, "batch_sampler", None)
    if inner is None and is_needed:
        # A DataLoader refuses to have it assigned.
        inner = vars(loader.base_dataloader)[name] = BatchSamplerShard(outer)
    return inner


class _Position:
    """Stands in for a loader's batch sampler, and leaves out the batches that have been trained."""

    def __init__(self, loader: Any) -> None:
        self._shard = _shard_of(loader, is_needed=True)
        self._loader, self._batches = loader, self._shard.batch_sampler
        self._shard.batch_sampler = self
        generator = getattr(getattr(self._batches, "sampler", None), "generator", None)
        self._order = Order(lambda: list(self._batches), generator)
        # Of all ranks: the batches that have been given out, and those in finished optimizer steps.
        self._given = self._trained = 0
        self._begun_in: int | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[Any]]:
        # Copies, since Accelerate pads the last batch in place.
        yield from map(list, itertools.islice(self._order.get(), self._trained, None))

    def follow(self, iterate: _Iterate) -> Iterator[Any]:
        loader, epoch = self._loader, self._loader.iteration
        if self._begun_in == session.generation():  # The script itself has left the last pass.
            self._trained, self._order.seed = 0, None
        self._given, self._begun_in = self._trained, session.generation()
        for batch in iterate(loader):
            self._given += 1 if self._shard.split_batches else session.size()
            yield batch
            self._note_step()
        self.install((epoch + 1, 0, None))

    def capture(self) -> object:
        self._note_step()
        return self._loader.iteration, self._trained, self._order.seed

    def install(self, captured: Any) -> None:
        self._loader.iteration, self._trained, self._order.seed = captured
        self._given, self._begun_in = self._trained, None

    def _note_step(self) -> None:
        """A recovery drops the gradients that have only been accumulated."""
        if self._loader.gradient_state.sync_gradients:
            self._trained = self._given


class _LoaderHandler(_InCommit):
    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def set_value(self, value: Any) -> None:
        is_stream = isinstance(value.dataset, IterableDataset)
        if is_stream or value.batch_sampler is None or value.use_stateful_dataloader:
            raise TypeError(
                "a state can keep a prepared loader only if that batches a dataset with a length, "
                "and is not stateful; for a stream, use elastic.GlobalBatchStream"
            )
        self.value = value
        if "_shoal_position" not in vars(value):
            value._shoal_position = _Position(value)

    def _capture(self) -> object:
        return self.value._shoal_position.capture()

    def _install(self, captured: Any) -> None:
        self.value._shoal_position.install(captured)
