"""Gives Hugging Face's `Trainer` the micro-batches of the starting size, at any size.

Trainer goes on counting as it did then. Each of its micro-batches is a *bundle* of this rank's
passes at that position, which at the starting size holds just the one that it always did.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self
from unittest import mock

import numpy as np
import torch
import wrapt
from accelerate.utils import recursively_apply, send_to_device

from shoal._collectives import session
from shoal.torch._integrations.accelerate_loaders import unsharded
from shoal.torch._integrations.dealing import Pass, deal
from shoal.torch._integrations.orders import Order

# Each micro-batch, with its weight.
_Bundle = list[tuple[Any, float]]


class Layout(NamedTuple):
    """Of a step, as the job started."""

    ranks: int
    positions: int
    batch_size: int

    def positions_in(self, samples: int, drop_last: bool) -> int:
        width = self.ranks * self.batch_size
        return samples // width if drop_last else -(-samples // width)

    def micro_batch(self, order: np.ndarray, number: int) -> list[Any]:
        """Several ranks get whole batches, by repeating the epoch's first samples."""
        first, end = number * self.batch_size, (number + 1) * self.batch_size
        places = range(first, end if self.ranks > 1 else min(end, len(order)))
        return list(order.take(places, axis=0, mode="wrap").tolist())


class Batches:
    """Stands in for the training loader."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._stock = trainer, trainer.callback_handler.train_dataloader
        self.dataset, self._drop_last = self._stock.dataset, trainer.args.dataloader_drop_last
        self._sampler = sampler = unsharded(self._stock).sampler
        self.order = Order(lambda: np.array(list(sampler)), getattr(sampler, "generator", None))
        self.layout = Layout(
            session.size(), trainer.args.gradient_accumulation_steps, trainer._train_batch_size
        )
        self._loader = copy.copy(self._stock.base_dataloader)
        # A DataLoader refuses to have it assigned.
        vars(self._loader)["batch_sampler"] = _Restartable(self._indices)
        self._first = self._next = 0
        self._weight = 1.0

    def __len__(self) -> int:
        return self.layout.positions_in(len(self._sampler), self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._next = self._first
        return self.order.iterate(self._loader)

    @property
    def steps_per_epoch(self) -> int:
        return max(1, -(-len(self) // self.layout.positions))

    def set_epoch(self, epoch: int) -> None:
        self._stock.set_epoch(epoch)

    def starting_at(self, position: int) -> Self:
        self._first = position
        return self

    def methods(self) -> dict[str, Callable[..., Any]]:
        """Those of the trainer that meet a bundle."""
        trainer = self._trainer
        count_flops, count_tokens = trainer.floating_point_ops, trainer._track_num_input_tokens

        def track_tokens(bundle: _Bundle) -> None:
            if trainer.args.include_num_input_tokens_seen != "no":
                for each in _counted(bundle):
                    count_tokens(each)

        return {
            "get_resumed_dataloader": lambda _, position: self.starting_at(position),
            "get_batch_samples": self._fetch_step,
            "training_step": functools.partial(self._run_bundle, trainer.training_step),
            "floating_point_ops": lambda bundle: sum(map(count_flops, _counted(bundle))),
            "_track_num_input_tokens": track_tokens,
        }

    def weighted_backward(self) -> contextlib.AbstractContextManager[Any]:
        accelerator = self._trainer.accelerator
        backward = accelerator.backward

        def weigh_and_backward(loss: torch.Tensor, **options: Any) -> None:
            backward(loss if self._weight == 1 else loss * self._weight, **options)

        return mock.patch.object(accelerator, "backward", weigh_and_backward)

    @contextlib.contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """A loss may be scaled by the number of ranks. Collectives still see the true one."""
        trainer, ranks = self._trainer, self.layout.ranks
        if ranks == session.size():
            yield
            return
        pretending = _WithSize(trainer.args.distributed_state, ranks)
        with (
            mock.patch.object(trainer.accelerator.state, "num_processes", ranks),
            mock.patch.object(trainer.args, "distributed_state", pretending),
        ):
            yield

    def _passes(self, first: int) -> list[list[Pass]]:
        """Of the step that begins at this position of the epoch."""
        positions = min(self.layout.positions, len(self) - first)
        return (
            deal(positions, self.layout.ranks, session.size(), session.rank()) if positions else []
        )

    def _indices(self) -> Iterator[list[Any]]:
        order, layout = self.order.get(), self.layout
        for first in range(self._first, len(self), layout.positions):
            for passes in self._passes(first):
                for each in passes:
                    yield layout.micro_batch(order, first * layout.ranks + each.number)

    def _fetch_step(
        self, loaded: Iterator[Any], _: int, device: torch.device
    ) -> tuple[list[_Bundle], Any]:
        does_not_block = self._trainer.accelerator.non_blocking
        bundles = [
            [(send_to_device(next(loaded), device, does_not_block), each.weight) for each in passes]
            for passes in self._passes(self._next)
        ]
        self._next += len(bundles)
        counted = [each for bundle in bundles for each in _counted(bundle)]
        return bundles, self._trainer._get_num_items_in_batch(counted, device)

    def _run_bundle(
        self, run: Callable[..., torch.Tensor], model: Any, bundle: _Bundle, items: Any
    ) -> torch.Tensor:
        trainer = self._trainer
        total = torch.zeros_like(trainer._tr_loss)
        for number, (inputs, self._weight) in enumerate(bundle, 1):
            is_last = number == len(bundle)
            syncing = contextlib.nullcontext() if is_last else trainer.accelerator.no_sync(model)
            with syncing, self.as_at_the_start():
                total += run(model, inputs, items).detach() * self._weight
        return total


class _Restartable:
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


class _WithSize(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, state: object, size: int) -> None:
        super().__init__(state)
        self._self_size = size

    @property
    def num_processes(self) -> int:
        return self._self_size


def _counted(bundle: _Bundle) -> list[Any]:
    """A filler has no rows, but is there for the collectives in which ranks add their counts."""
    return [inputs if weight else recursively_apply(_emptied, inputs) for inputs, weight in bundle]


def _emptied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:0] if tensor.dim() else tensor
