"""How a state resumes when each rank keeps a model of its own."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from shoal._collectives import objects, session
from shoal._collectives.ops import Sum
from shoal.torch._state import broadcast_all, run_all
from shoal.torch._tensors import collectives
from shoal.torch.elastic._packing import Layout, Packed


class Census(NamedTuple):
    """`source` is the survivor whose last commit is the oldest, so that no sample is skipped."""

    source: int
    steps: int
    survivors: int

    @property
    def has_newcomers(self) -> bool:
        return self.survivors < session.size()


def take_census(is_survivor: bool, committed_steps: int) -> Census | None:
    """None if no rank has survived."""
    everyone = objects.allgather_object((is_survivor, committed_steps), "elastic survivors")
    survivors = [(steps, rank) for rank, (survives, steps) in enumerate(everyone) if survives]
    return Census(*min(survivors)[::-1], len(survivors)) if survivors else None


def share(packed: Packed | None, source: int) -> Packed:
    """The source's, on every rank. The others pass None."""

    def describe() -> bytes:
        assert packed
        return msgspec.msgpack.encode((packed.objects, Layout.of(packed.tensors).header()))

    message = objects.share_bytes(describe if packed else None, source, "elastic state")
    if packed is None:
        pickles, header = msgspec.msgpack.decode(message, type=tuple[dict[str, bytes], bytes])
        layout = Layout.parse(header)
        packed = Packed(pickles, layout.views(memoryview(bytearray(layout.data_bytes))))
    broadcast_all({f"elastic state {name}": each for name, each in packed.tensors.items()}, source)
    return packed


def give_mean_to_newcomers(tensors: Iterable[Tensor], is_survivor: bool, survivors: int) -> None:
    floating = [each for each in tensors if each.is_floating_point()]
    sums = [each.clone() if is_survivor else each.zero_() for each in floating]
    run_all(
        {f"elastic mean {number}": each for number, each in enumerate(sums)},
        lambda tensor, name: collectives.allreduce_async_(tensor, None, name, Sum, 1 / survivors),
    )


def optimizer_options(value: object) -> list[dict[str, object]] | None:
    """Learning rates follow the common step count, though an optimizer's state is a rank's own."""
    if not isinstance(value, torch.optim.Optimizer):
        return None
    return [{k: v for k, v in group.items() if k != "params"} for group in value.param_groups]
