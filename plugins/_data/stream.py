"""Global batches from data that can only be read in order, and has no known length."""

import contextlib
import copy
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from shoal._collectives.objects import allgather_object
from shoal._data.dealer import Dealer
from shoal._data.lanes import Epoch, Progress
from shoal._data.settings import report_changes, require_positive
from shoal._data.sources import Source
from shoal._data.stepping import Stepper
from shoal.runtime.base.errors import MismatchError

T = TypeVar("T")


class GlobalBatchStream:
    """As GlobalBatchSampler, for shards that are read in order, and need no length.

    `shards` is a list of iterables of samples, or of anything that `read` turns into one, or an
    iterable dataset. Each must give the same samples whenever and wherever it is read. Put the
    stream into the state, make a `loader`, and train through `steps`.

    It reads `lanes` shards at a time, and shuffles among `shuffle_buffer` samples of them. The
    order depends on both, and not on the ranks. A rank reads only the lanes of its own share.
    """

    _stepper = Stepper

    def __init__(
        self,
        shards: Iterable[Any],
        batch_size: int,
        max_micro_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        read: Callable[[Any], Iterable[Any]] | None = None,
        lanes: int = 16,
        shuffle_buffer: int = 2048,
        balance: bool = True,
    ) -> None:
        cap = batch_size if max_micro_batch is None else max_micro_batch
        require_positive(
            batch_size=batch_size, max_micro_batch=cap, lanes=lanes, shuffle_buffer=shuffle_buffer
        )
        self._source = Source(shards, read)
        self._settings: dict[str, Any] = {
            "shards": self._source.count,
            "checksum": self._source.checksum,
            "lanes": min(lanes, self._source.count),
            "shuffle_buffer": shuffle_buffer,
            "shuffle": bool(shuffle),
            "seed": int(seed),
            "batch_size": batch_size,
            "drop_last": bool(drop_last),
        }
        self._began_with = self._settings
        self._cap, self._balance = cap, balance
        self.epoch = 0
        self._progress = Progress(0)
        self._dealer: Dealer | None = None
        # This rank's micro-batches that the loader has yet to ask for.
        self._waiting: deque[list[Any]] | None = None

    def loader(self, transform: Callable[[Any], Any] | None = None) -> Iterable[Any]:
        """Yields each micro-batch as a list of samples, after `transform`."""
        return _Loader(self, transform)

    def steps(self, loader: Iterable[T], *optimizers: Any) -> Iterator[Iterator[tuple[T, float]]]:
        """As GlobalBatchSampler's. All ranks must take its steps together."""
        if getattr(loader, "batch_sampler", loader) is not self:
            raise ValueError("the loader must be one that this stream's loader() returned")
        if not (self._dealer and self._dealer.is_current):
            self._dealer = Dealer(self._settings["batch_size"], self._cap)
        stepper = self._stepper(self, self._dealer, loader, optimizers, self._balance)
        ahead = self._agree(
            getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0)
        )
        self._waiting = deque()
        with contextlib.closing(self._open_epoch()) as epoch:
            batches, plan = _again_and_again(loader), self._plan(epoch, self._dealer, self._waiting)
            planned = deque(itertools.islice(plan, ahead))
            while True:
                planned += itertools.islice(plan, 1)
                if not planned:
                    break
                count, after = planned.popleft()
                done = functools.partial(setattr, self, "_progress", after)
                yield stepper.begin((self.epoch, after.position - count), count, batches, done)
                stepper.check_finished()
        if not epoch.progress.position:
            raise ValueError("the stream's shards have no samples")
        self.epoch, self._progress, self._waiting = self.epoch + 1, Progress(0), None

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, **self._progress._asdict(), **self._began_with}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._began_with = {name: state_dict[name] for name in self._settings}
        self._progress = Progress(*(state_dict[name] for name in Progress._fields))
        self.epoch = state_dict["epoch"]

    def __iter__(self) -> Iterator[list[Any]]:
        """For the loader. It ends when no planned step has a further micro-batch for this rank."""
        if (waiting := self._waiting) is None:
            raise RuntimeError("a stream can be read only through its steps()")
        return iter(lambda: waiting.popleft() if waiting else None, None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dealer": None, "_waiting": None}

    def _agree(self, prefetched: int) -> int:
        """How many steps to plan ahead. Planning has collectives, so all ranks must agree."""
        own = self._settings | {"epoch": self.epoch, "position": self._progress.position}
        ranks = allgather_object((own, prefetched), "stream settings")
        for rank, (theirs, _) in enumerate(ranks):
            if names := [name for name in own if theirs[name] != ranks[0][0][name]]:
                raise MismatchError(
                    f"the streams of ranks 0 and {rank} differ in their {names[0]}. Give every "
                    "rank all shards, in one order, and put the stream into the state"
                )
        return max(each for _, each in ranks)

    def _open_epoch(self) -> Epoch:
        settings, position = self._settings, self._progress.position
        binding = settings.keys() - {"batch_size", "drop_last"} if position else ()
        where = f"at sample {position} of epoch {self.epoch}"
        report_changes(self._began_with, settings, binding, where)
        self._began_with, lanes = settings, settings["lanes"]
        key = [settings["seed"] % 2**32, self.epoch] if settings["shuffle"] else None
        block_size = math.ceil(settings["shuffle_buffer"] / lanes)
        return Epoch(self._source, lanes, block_size, settings["batch_size"], key, self._progress)

    def _plan(
        self, epoch: Epoch, dealer: Dealer, waiting: deque[list[Any]]
    ) -> Iterator[tuple[int, Progress]]:
        """Queues each step's micro-batches, and yields its size and the progress after it."""
        fewest = dealer.batch_size if self._settings["drop_last"] else 1
        while True:
            place = self.epoch, epoch.progress.position
            if (count := epoch.advance(functools.partial(dealer.bounds, place))) < fewest:
                return
            for piece in dealer.cut_for_loader(place, count):
                if piece:
                    waiting.append(epoch.samples(piece))
                else:  # Padding is a copy, since a transform may change a sample in place.
                    nearest = min(piece.start, count - 1)
                    waiting.append(copy.deepcopy(epoch.samples(range(nearest, nearest + 1))))
            yield count, epoch.progress


class _Loader:
    def __init__(self, stream: GlobalBatchStream, transform: Callable[[Any], Any] | None) -> None:
        self.batch_sampler, self._transform = stream, transform

    def __iter__(self) -> Iterator[list[Any]]:
        for samples in self.batch_sampler:
            yield list(map(self._transform, samples)) if self._transform else samples


def _again_and_again(loader: Iterable[T]) -> Iterator[T]:
    """On a rank that gets no samples in some steps, the loader runs dry before the epoch ends."""
    while True:
        yield from loader
