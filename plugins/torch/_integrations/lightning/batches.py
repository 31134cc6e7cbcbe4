"""Gives Lightning's loop the micro-batches of the starting size, on any number of ranks.

Lightning goes on counting batches as at that size. Each of its batches is a *position*, at which
this rank runs one pass, several, or none.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from shoal._collectives import session
from shoal._collectives.objects import broadcast_object
from shoal.torch._integrations.dealing import deal
from shoal.torch._internals import version_of

# Lightning puts a script's own sampler inside one of these.
_WRAPPER = "DistributedSamplerWrapper"


class Turn(NamedTuple):
    """A pass, whose number counts from the start of the epoch."""

    number: int
    weight: float
    ends_step: bool


def plan(
    positions: range, accumulate: int, start_size: int, size: int, rank: int
) -> Iterator[list[Turn]]:
    """This rank's turns at each position. A step's first has some, so hooks always have a batch."""
    for _, group in itertools.groupby(positions, lambda position: position // accumulate):
        step = list(group)
        dealt = deal(len(step), start_size, size, rank)
        passes = [each for share in dealt for each in share]
        turns = (
            Turn(step[0] * start_size + each.number, each.weight, each is passes[-1])
            for each in passes
        )
        for share in reversed(dealt):
            yield list(itertools.islice(turns, len(share)))


def sampler_of(loader: Any) -> Any:
    """The loader's DistributedSampler, if that alone divides its data."""
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        return None
    kind: type = type(sampler := loader.batch_sampler.sampler)
    return sampler if kind is DistributedSampler or kind.__name__ == _WRAPPER else None


def batch_size_of(trainer: Any) -> int:
    return int(trainer.train_dataloader.batch_sampler.batch_size)


def aim(sampler: Any, num_replicas: int, rank: int) -> None:
    fresh: Any = DistributedSampler(
        sampler.dataset, num_replicas, rank, drop_last=sampler.drop_last
    )
    for name in ("num_replicas", "rank", "num_samples", "total_size"):
        setattr(sampler, name, getattr(fresh, name))


def obstacle(pl: Any, trainer: Any) -> str:
    if (combined := trainer.fit_loop._combined_loader) is None:
        return ""
    if isinstance(trainer.fit_loop._data_fetcher, pl.loops.fetchers._DataLoaderIterDataFetcher):
        return "training_step takes its batches itself"
    if combined.iterables is not combined.flattened[0]:
        return "it trains on a collection of loaders"
    if sampler_of(combined.iterables) is None or not getattr(combined.iterables, "in_order", True):
        return "its training data is iterable, or not batched in order from a DistributedSampler"
    return ""


class _Indices:
    """A batch sampler. Persistent workers hold on to it, so only its source is replaced."""

    source: Callable[[], Iterator[list[int]]]

    def __iter__(self) -> Iterator[list[int]]:
        yield from self.source()


class Feeder:
    """Stands in for the data fetcher of one fit. It begins wherever Lightning's counters are."""

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer = pl, trainer
        self._progress = trainer.fit_loop.epoch_loop.batch_progress
        # Lightning has made the first epoch's iterator already, for the ranks of this generation.
        self._generation = session.generation() if session.has_joined() else None
        self._stream: Iterator[tuple[list[Turn] | None, list[Any]]] | None = None
        self._loader: Any = None
        self._copy: Any = None
        self._indices = _Indices()
        self._accumulate, self._drawn_epoch = 0, -1
        self._turns: list[Turn] | None = None
        self._batches: list[Any] = []
        self._result: Any = None
        self._fingerprint: list[object] = []
        self.start_size = 0
        # Lightning's loop uses these.
        self.fetched, self.done = 0, False
        self._start_profiler: Callable[[], None] = lambda: None
        self._stop_profiler = self._start_profiler

    def __iter__(self) -> "Feeder":
        self._stream = None
        return self

    def __next__(self) -> tuple[Any, int, int]:
        position, total = self._progress.current.ready, self._trainer.num_training_batches
        has_new_steps = self._turns and self._accumulate != self._trainer.accumulate_grad_batches
        if self._stream is None or has_new_steps:
            self._stream = self._open(position, total)
        self._start_profiler()
        try:
            self._turns, batches = next(self._stream)
        finally:
            self._stop_profiler()
        self._batches = batches or self._batches
        self.done = position + 1 >= total
        return self._batches[0], position, 0

    def close(self) -> None:
        self._stream = self._loader = self._copy = None

    def last_batch(self) -> Any:
        """One of those at the position that has just ended. All ranks call this together."""
        number = (self._progress.current.ready - 1) * self.start_size
        turn = Turn(number + session.rank() % self.start_size, 0.0, False)
        return self._transfer(next(self._load([[turn]], is_again=True)))

    def note_batch(self, stock: Callable[..., None], batch: Any, *rest: Any) -> None:
        """Around the logger connector's `on_batch_start`, which comes just before the hooks."""
        if self._turns:
            self._fingerprint = _fingerprint(batch)
        stock(batch, *rest)

    def make_closure(self, stock: Callable[..., Any], arguments: Any, *rest: Any) -> Any:
        closure = stock(arguments, *rest)
        if self._turns is not None:
            closure.closure = lambda: self._run_turns(
                lambda batch: stock(arguments | {"batch": batch}, *rest), arguments["batch"]
            )
        return closure

    def _run_turns(self, closure_for: Callable[[Any], Any], first: Any) -> Any:
        """The result is that of the batch which the hooks are given."""
        trainer, call = self._trainer, self._pl.trainer.call
        do_hooks_edit = bool(self._turns) and self._fingerprint != _fingerprint(first)
        for index, turn in enumerate(self._turns or ()):
            batch = self._transfer(self._batches[index]) if index else first
            if index and do_hooks_edit:
                hook = ("on_train_batch_start", batch, self._progress.current.ready - 1)
                call._call_callback_hooks(trainer, *hook)
                call._call_lightning_module_hook(trainer, *hook)
            closure = closure_for(batch)
            closure._backward_fn = _weighted(closure._backward_fn, turn.weight)
            closure._zero_grad_fn = None if index else closure._zero_grad_fn
            trainer.strategy.model.require_backward_grad_sync = turn.ends_step
            result = closure.closure()
            self._result = self._result if index else result
        return self._result

    def _transfer(self, batch: Any) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        type(connector := trainer._logger_connector).on_batch_start(connector, batch)
        return batch

    def _open(self, first: int, total: int) -> Iterator[tuple[list[Turn] | None, list[Any]]]:
        trainer, size, rank = self._trainer, session.size(), session.rank()
        if reason := obstacle(self._pl, trainer):
            raise RuntimeError(f"Shoal cannot deal this epoch's batches, since {reason}")
        self._accumulate, fetcher = trainer.accumulate_grad_batches, trainer.fit_loop._data_fetcher
        if first == 0 and size == self.start_size:
            if trainer.current_epoch or self._generation != session.generation():
                iter(fetcher)
            self._drawn_epoch = trainer.current_epoch
            return ((None, [next(fetcher)[0]]) for _ in range(total))
        for each in trainer.fit_loop._combined_loader._iterator.iterators:
            getattr(each, "_shutdown_workers", lambda: None)()
        trainer.train_dataloader._iterator = None
        turns = plan(range(first, total), self._accumulate, self.start_size, size, rank)
        taken, ahead = itertools.tee(turns)
        batches = self._load(ahead, is_again=first > 0)
        return ((each, [next(batches) for _ in each]) for each in taken)

    def _load(self, turns: Iterable[list[Turn]], is_again: bool) -> Iterator[Any]:
        if (loader := self._trainer.train_dataloader) is not self._loader:
            self._loader, self._copy = loader, copy.copy(loader)
            vars(self._copy).update(batch_sampler=self._indices, _iterator=None)
        span = loader.batch_sampler.batch_size * self.start_size

        def source() -> Iterator[list[int]]:
            order = self._order(is_again)
            for turn in itertools.chain.from_iterable(turns):
                position, rank = divmod(turn.number, self.start_size)
                yield order[position * span + rank : (position + 1) * span : self.start_size]

        self._indices.source = source
        with _keeping_draws(is_again):
            batches: Iterator[Any] = iter(self._copy)
        return batches

    def _order(self, is_again: bool) -> list[int]:
        """Of the whole epoch, with the samples that were repeated to fill all starting ranks."""
        sampler, epoch = copy.copy(sampler_of(self._loader)), self._trainer.current_epoch
        aim(sampler, self.start_size, 0)
        sampler.num_replicas, sampler.num_samples = 1, sampler.total_size
        order: list[int] = list(DistributedSampler.__iter__(sampler))
        if type(sampler) is DistributedSampler:
            return order
        # The script's sampler may not draw the same twice.
        if not (is_again and self._drawn_epoch == epoch):
            with _keeping_draws(is_again):
                sampler.dataset.reset()
        drawn = broadcast_object(sampler.dataset._sampler_list, name="lightning order")
        sampler.dataset._sampler_list, self._drawn_epoch = drawn, epoch
        return [drawn[index] for index in order]


def _keeping_draws(is_again: bool) -> contextlib.AbstractContextManager[None]:
    """An iterator draws a seed, and a sampler an order, which an undisturbed epoch does once."""
    return torch.random.fork_rng([], enabled=is_again)


def _weighted(backward: Callable[[Any], None], weight: float) -> Callable[[Any], None]:
    return lambda loss: backward(loss * weight)


def _fingerprint(batch: Any) -> list[object]:
    """Changes if a hook edits the batch in place, as MixUp does."""
    tensors = filter(torch.is_tensor, tree_leaves(batch))
    return [(id(each), version_of(each)) for each in tensors]
