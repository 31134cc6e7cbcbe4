"""Steps a shard parameter by parameter, once those of its bucket have not all had the same steps.

Each then needs scalars of its own, such as Adam's count. The shard's state has them under `APART`,
the same on every rank, with None for a parameter that has never been stepped.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.torch._optimizers.buckets import Bucket

APART = "scalars by parameter"
State = dict[str, Any]


def is_shard(value: object) -> bool:
    """Of the values in an optimizer's state. The others, such as the step, are common."""
    return isinstance(value, Tensor) and value.dim() > 0


def scalars_of(state: State, bucket: Bucket) -> list[State | None]:
    """Copies, for each of its parameters."""
    common = {key: value for key, value in state.items() if not is_shard(value)} if state else None
    return [
        None
        if each is None
        else {k: v.clone() if torch.is_tensor(v) else v for k, v in each.items()}
        for each in state.get(APART, [common] * len(bucket.parameters))
    ]


def state_apart(shards: State, scalars: list[State | None]) -> State:
    """With one parameter's scalars in their usual place too, where loading a state expects some."""
    return shards | next(filter(None, scalars), {}) | {APART: scalars}


@contextlib.contextmanager
def stepping_apart(
    optimizer: Optimizer, buckets: list[list[Bucket]], absent: set[Tensor]
) -> Iterator[None]:
    """Meanwhile the groups hold, in place of such a shard, its pieces that have a gradient."""
    with contextlib.ExitStack() as undo:
        for group, own in zip(optimizer.param_groups, buckets, strict=True):
            stepped: list[Tensor] = []
            for bucket in own:
                is_even = APART not in optimizer.state.get(bucket.shard, ())
                if bucket.shard.grad is None or (is_even and absent.isdisjoint(bucket.parameters)):
                    stepped.append(bucket.shard)
                elif not absent.issuperset(bucket.parameters):
                    stepped += undo.enter_context(_pieces(optimizer, bucket, absent))
            undo.callback(group.update, params=group["params"])
            group["params"] = stepped
        yield


@contextlib.contextmanager
def _pieces(optimizer: Optimizer, bucket: Bucket, absent: set[Tensor]) -> Iterator[list[Tensor]]:
    state, gradient = optimizer.state[bucket.shard], bucket.shard.grad
    assert gradient is not None
    scalars = state[APART] if APART in state else scalars_of(state, bucket)
    shards = {key: value for key, value in state.items() if is_shard(value)}
    pieces: dict[Tensor, tuple[int, slice]] = {}
    for index, span in enumerate(bucket.spans()):
        if bucket.parameters[index] not in absent:
            piece = bucket.shard.detach()[span]
            piece.grad, pieces[piece] = gradient[span], (index, span)
            if (own := scalars[index]) is not None:
                optimizer.state[piece] = own | {key: each[span] for key, each in shards.items()}
    try:
        yield list(pieces)
    finally:
        for piece, (index, span) in pieces.items():
            own = optimizer.state.pop(piece, {})
            for key in [key for key, value in own.items() if is_shard(value)]:
                value = own.pop(key)
                if key not in shards:
                    shards[key] = value.new_zeros(bucket.shard.shape)
                shards[key][span] = value  # Nothing is copied if it was changed in place.
            scalars[index] = own
        optimizer.state[bucket.shard] = state_apart(shards, scalars)
