"""Hands out a sampler's steps, one micro-batch at a time."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from shoal._data.dealer import Dealer, Place

T = TypeVar("T")


class Stepper:
    """For one call of `steps`. Make it before the loader's iterator, which follows the dealer.

    Here the script reduces its gradients itself, so every rank gets equally many micro-batches. A
    framework's subclass tells its optimizers what to expect instead.
    """

    def __init__(
        self,
        sampler: object,
        dealer: Dealer,
        loader: Iterable[Any],
        reducers: Sequence[Any],
        balance: bool,
    ) -> None:
        source = getattr(loader, "batch_sampler", sampler)
        if source is not sampler or not getattr(loader, "in_order", True):
            raise ValueError(
                "the loader must have this sampler as its batch_sampler, and keep order"
            )
        self._dealer, self._scale = dealer, dealer.size
        self._is_unfinished = False
        workers = getattr(loader, "num_workers", 0)
        dealer.set_loader(workers, loader is sampler or hasattr(loader, "batch_sampler"))
        # Its time includes the start of the loader's workers.
        self._skips_timing = workers > 0
        self._set_rules(reducers, balance)

    def begin(
        self, place: Place, count: int, batches: Iterator[T], done: Callable[[], None]
    ) -> Iterator[tuple[T, float]]:
        """The micro-batches of the step with the `count` samples from `place` on."""
        dealer = self._dealer
        is_timed = dealer.begin_step(place) and count == dealer.batch_size
        is_timed, self._skips_timing = is_timed and not self._skips_timing, False
        pieces, self._is_unfinished = dealer.cut(place, count), True
        count = self._announce_step(place, count, pieces)
        return self._micro_batches(pieces, count, batches, done, is_timed)

    def check_finished(self) -> None:
        if self._is_unfinished:
            raise RuntimeError("every micro-batch of a step must be used before the next step")

    def _set_rules(self, reducers: Sequence[Any], balance: bool) -> None:
        if reducers:
            raise TypeError("outside PyTorch, steps takes only the loader")
        # Padding would have a rank with a small share make as many passes as any other.
        self._dealer.set_rules(is_padded=True, limits=None)

    def _announce_step(self, place: Place, count: int, pieces: Sequence[range]) -> int:
        """Returns the number of samples over which the mean is taken."""
        return count

    def _announce_pass(self, left: int) -> None:
        pass

    def _note_padding(self, is_padding: bool) -> None:
        pass

    def _micro_batches(
        self,
        pieces: Sequence[range],
        count: int,
        batches: Iterator[T],
        done: Callable[[], None],
        is_timed: bool,
    ) -> Iterator[tuple[T, float]]:
        clock, left = self._dealer.clock, len(pieces)
        if is_timed:
            clock.start()
        if not left:
            self._announce_pass(0)
        for piece in pieces:
            self._announce_pass(left)
            batch = self._load_timed(batches, left) if is_timed else next(batches)
            left -= 1
            self._note_padding(not piece)
            try:
                yield batch, self._scale * len(piece) / count
            except GeneratorExit:
                clock.cancel()
                raise
            finally:
                self._note_padding(False)
        if is_timed:
            clock.stop()
        self._is_unfinished = False
        done()

    def _load_timed(self, batches: Iterator[T], left: int) -> T:
        clock, asked_at = self._dealer.clock, time.perf_counter()
        batch = next(batches)
        clock.note_loading(time.perf_counter() - asked_at)
        if left == 1:
            clock.before_last_pass()
        return batch
