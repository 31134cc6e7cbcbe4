"""Samplers that know their place in the epoch, so that a resize neither skips nor repeats data."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from shoal._collectives import session
from shoal._data import orders
from shoal._data.dealer import Dealer
from shoal._data.settings import report_changes, require_positive
from shoal._data.stepping import Stepper
from shoal.runtime.base.errors import MismatchError

T = TypeVar("T")

_INDICES_AT_ONCE = 1024


class _Shuffling:
    """Has an order for each epoch, and remembers the settings that the order depends on."""

    epoch: int
    # A run that the first release began goes on with its lists, at any length.
    _always_lists = True
    # Those with which the epoch began, and whether they were loaded and are yet to be checked.
    _began_with: dict[str, Any] | None = None
    _is_unchecked = False
    # These two are made again when needed. The order is kept, since a list takes long to shuffle.
    _kept_order: tuple[object, orders.Order] | None = None
    _dealer: Dealer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_kept_order", "_dealer")}

    def _settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _describe(self, name: str, position: int) -> dict[str, Any]:
        settings = self._began_with or self._settings()
        state = {"epoch": self.epoch, name: position}
        # A new sampler asks for no more than the first release saved, since a loader such as
        # torch.distributed.checkpoint looks for each of its keys.
        if self.epoch or position or settings["length"] > orders.LONGEST_LIST:
            state.update(settings, always_lists=self._always_lists)
        return state

    def _take_settings(self, state: dict[str, Any], position: int) -> None:
        self.epoch = state["epoch"]
        self._always_lists = state.get("always_lists", bool(self.epoch or position))
        saved = {name: state[name] for name in self._settings() if name in state}
        self._began_with, self._is_unchecked = saved if "length" in saved else None, True

    def _begin(self, position: int) -> int:
        """Returns where to go on. It checks only now, as a script may swap its data first."""
        saved, now = self._began_with or {}, self._settings()
        if self._is_unchecked:
            is_over = bool(position and saved and position >= _end(saved))
            binding = {"shuffle", "length", "seed"} if position and not is_over else set()
            if not now["shuffle"]:
                binding -= {"seed", "length"} if position <= now["length"] else {"seed"}
            report_changes(saved, now, binding, f"at sample {position} of epoch {self.epoch}")
            position = _end(now) if is_over and saved != now else position
        self._began_with, self._is_unchecked = now, False
        return position

    def _order(self, listing: Callable[[int, int, int], orders.Order], epoch: int) -> orders.Order:
        settings = self._settings()
        if not settings["shuffle"]:
            return list
        arguments = settings["length"], settings["seed"], epoch
        is_listed = self._always_lists or settings["length"] <= orders.LONGEST_LIST
        if not self._kept_order or self._kept_order[0] != (is_listed, arguments):
            self._kept_order = None  # Two long lists may not fit.
            order = listing(*arguments) if is_listed else orders.Permutation(*arguments)
            self._kept_order = (is_listed, arguments), order
        return self._kept_order[1]


class ElasticSampler(_Shuffling):
    """Horovod's: each rank gets an equal part of the samples that are not recorded yet."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._always_lists = False
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Call this at the end of an epoch. At the start, it would undo a restore."""
        self.epoch, self.processed_num = epoch, 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, Any]:
        return self._describe("processed_num", self.processed_num)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.processed_num = state_dict["processed_num"]
        self._take_settings(state_dict, self.processed_num)
        self.reset()

    def reset(self) -> None:
        self.num_replicas, self.rank = session.size(), session.rank()
        self._start = (self.epoch, self.processed_num)

    def __len__(self) -> int:
        return -(-max(0, len(self.dataset) - self._start[1]) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        epoch, processed = self._start
        if (start := self._begin(processed)) != processed:
            self._start, self.processed_num = (epoch, start), start
        order, length = self._order(orders.python_list, epoch), len(self.dataset)
        own = range(start + self.rank, length, self.num_replicas)
        runs = (own[at : at + _INDICES_AT_ONCE] for at in range(0, len(own), _INDICES_AT_ONCE))
        padding = range(0)
        if len(own) < len(self):  # It comes from the start of what is left.
            again = start + (self.rank + len(own) * self.num_replicas) % (length - start)
            padding = range(again, again + 1)
        return itertools.chain.from_iterable(map(order, itertools.chain(runs, [padding])))

    def _settings(self) -> dict[str, Any]:
        return {"length": len(self.dataset), "shuffle": bool(self.shuffle), "seed": int(self.seed)}


class GlobalBatchSampler(_Shuffling):
    """Fixes the samples of each step, and divides them among whichever ranks are present.

    Put it into the state, and train through `steps`. A rank's share is cut into micro-batches of at
    most `max_micro_batch` samples. With `balance`, a PyTorch rank that is clearly slower than the
    others gets a smaller share.
    """

    _balance = True
    _stepper = Stepper

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        max_micro_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        balance: bool = True,
    ) -> None:
        cap = batch_size if max_micro_batch is None else max_micro_batch
        require_positive(batch_size=batch_size, max_micro_batch=cap)
        self._dataset = dataset
        self._batch_size = batch_size
        self._cap = cap
        self._shuffle = shuffle
        self._seed = seed
        self._drop_last = drop_last
        self._balance = balance
        self._always_lists = False
        self.epoch = 0
        # The samples of this epoch that all ranks together have used.
        self._position = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(_end(self._settings()) / self._batch_size)

    def steps(self, loader: Iterable[T], *optimizers: Any) -> Iterator[Iterator[tuple[T, float]]]:
        """Yields the rest of the epoch's steps, and then moves on to the next epoch.

        A step yields this rank's micro-batches from `loader`, each with the weight for its mean
        loss. The sampler itself is a loader, of lists of indices. Every rank gets as many
        micro-batches as any other, the extra ones with a weight of zero.

        In PyTorch, give the optimizers too, or the model for DistributedDataParallel or FSDP. The
        optimizers are told how many backward passes to expect. They need no extra micro-batches
        unless the model has a SyncBatchNorm, so a step may then yield none.
        """
        stepper = self._stepper(self, self._current_dealer(), loader, optimizers, self._balance)
        self._resume()
        batches, last = iter(loader), _end(self._settings())
        for start in range(self._position, last, self._batch_size):
            end = min(start + self._batch_size, last)
            done = functools.partial(setattr, self, "_position", end)
            yield stepper.begin((self.epoch, start), end - start, batches, done)
            stepper.check_finished()
        self.epoch, self._position = self.epoch + 1, 0

    def state_dict(self) -> dict[str, Any]:
        return self._describe("position", self._position)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._position = state_dict["position"]
        self._take_settings(state_dict, self._position)

    def __len__(self) -> int:
        place = self.epoch, self._position
        return self._current_dealer().count_passes(place, _end(self._settings()))

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's micro-batches from here on. Reading ahead does not move the position."""
        self._resume()
        order, dealer = self._order(orders.numpy_list, self.epoch), self._current_dealer()
        epoch, last, size = self.epoch, _end(self._settings()), self._batch_size
        return (
            order(range(start + piece.start, start + piece.stop) or range(start, start + 1))
            for start in range(self._position, last, size)
            for piece in dealer.cut_for_loader((epoch, start), min(size, last - start))
        )

    def _settings(self) -> dict[str, Any]:
        return {
            "length": len(self._dataset),
            "batch_size": self._batch_size,
            "shuffle": bool(self._shuffle),
            "seed": int(self._seed),
            "drop_last": bool(self._drop_last),
        }

    def _global_batch(self, epoch: int, step: int) -> list[int]:
        start = step * self._batch_size
        end = min(start + self._batch_size, _end(self._settings()))
        return self._order(orders.numpy_list, epoch)(range(start, end))

    def _resume(self) -> None:
        self._position = self._begin(self._position)
        if self._position > len(self._dataset):
            raise MismatchError(
                f"cannot resume at sample {self._position} of epoch {self.epoch}: the dataset's "
                f"length is now only {len(self._dataset)}"
            )

    def _current_dealer(self) -> Dealer:
        if not (self._dealer and self._dealer.is_current):
            self._dealer = Dealer(self._batch_size, self._cap)
        return self._dealer


def _end(settings: dict[str, Any]) -> int:
    """The position at which an epoch is over."""
    length: int = settings["length"]
    return length - length % settings["batch_size"] if settings.get("drop_last") else length
