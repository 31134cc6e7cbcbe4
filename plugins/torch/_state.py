"""Gives every rank the same model and optimizer state."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from shoal._collectives import handles, objects, session
from shoal._collectives.collectives import broadcast_all
from shoal.runtime.base.errors import MismatchError
from shoal.torch._optimizers import placeholders
from shoal.torch._optimizers.base import Wrapper
from shoal.torch._optimizers.reduction import sparse_weights_of
from shoal.torch._optimizers.sharded import Sharded, is_shard
from shoal.torch._tensors import collectives

_Parameters = Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]]


def broadcast_parameters(params: _Parameters, root_rank: int) -> None:
    """Overwrites the tensors with the root's.

    `params` is a state dict, or any iterable of tensors or of (name, tensor) pairs.
    """
    broadcast_all(_by_name(params), root_rank)


def allreduce_parameters(params: _Parameters) -> None:
    """Overwrites the tensors with their means over all ranks. `params` is as above."""
    # Tied weights appear twice in a state dict, and two requests must not write one tensor.
    distinct = {
        (each.data_ptr(), each.shape) if each.numel() else name: (name, each)
        for name, each in _by_name(params).items()
    }
    handles.run_all(
        dict(distinct.values()), lambda each, name: collectives.allreduce_async_(each, None, name)
    )


def _by_name(params: _Parameters) -> dict[str, Tensor]:
    if isinstance(params, Tensor | str) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a list, not {type(params).__name__}")
    named: dict[str, Tensor] = {}
    for index, item in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (index, item)
        if not isinstance(tensor, Tensor):
            raise ValueError(
                f"params[{name!r}] is a {type(tensor).__name__}, not a tensor; "
                "send it with broadcast_object"
            )
        if named.setdefault(str(name), tensor) is not tensor:
            raise ValueError(f"params has two tensors named {name!r}")
    return named


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer, root_rank: int, model: torch.nn.Module | None = None
) -> None:
    """Copies the root's state and group options exactly, even if only the root has stepped.

    As in Horovod, a fresh optimizer's trainable parameters then have zero gradients, which are
    sparse for the sparse embeddings of `model`. They do not count as gradients in a step.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("the state of LBFGS cannot be broadcast")
    if isinstance(optimizer, Sharded):
        _require_nothing_to_shard(optimizer, root_rank)
    groups = optimizer.param_groups
    _require_same_groups([len(group["params"]) for group in groups])
    parameters = [parameter for group in groups for parameter in group["params"]]
    tensors: list[Tensor] = []
    if not any(optimizer.state.values()) and not isinstance(optimizer, Sharded):
        known = optimizer._live_models() if isinstance(optimizer, Wrapper) else []
        placeholders.place(optimizer, sparse_weights_of(known if model is None else [model]))

    def describe() -> bytes:
        options = [{key: group[key] for key in group if key != "params"} for group in groups]
        states = [optimizer.state.get(parameter) for parameter in parameters]
        return _pickle_without_data((options, states), tensors)

    is_root = session.rank() == root_rank
    description = objects.share_bytes(describe if is_root else None, root_rank, "optimizer state")
    if not is_root:
        options, states = _unpickle_without_data(description, tensors, parameters[0].device)
        for group, group_options in zip(groups, options, strict=True):
            group.update(group_options)
        # Not load_state_dict, which would cast the state to each parameter's dtype.
        optimizer.state.clear()
        for parameter, state in zip(parameters, states, strict=True):
            if state is not None:
                optimizer.state[parameter] = state
    broadcast_all({f"optimizer state {i}": tensor for i, tensor in enumerate(tensors)}, root_rank)


def _require_nothing_to_shard(optimizer: Sharded, root_rank: int) -> None:
    """The root's state is for its own elements, and would be wrong for any other rank's."""
    # Adagrad has state before its first step, and that is the same on every rank.
    learnt = [state for state in optimizer.state.values() if state.get("step", 1)]
    has_shards = any(is_shard(each) for state in learnt for each in state.values())
    if objects.broadcast_object(has_shards, root_rank) and session.size() > 1:
        raise ValueError(
            "a sharded optimizer's state cannot be broadcast; call load_state_dict on every rank"
        )


def _require_same_groups(sizes: list[int]) -> None:
    everyone = objects.allgather_object(sizes, "optimizer groups")
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise MismatchError(
                f"the optimizer's groups hold {everyone[0]} parameters on rank 0 "
                f"but {theirs} on rank {rank}"
            )


def _pickle_without_data(value: object, tensors: list[Tensor]) -> bytes:
    """Dense tensors go into `tensors`, and only their descriptions into the pickle."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, obj: object) -> object:
            if type(obj) is not Tensor or obj.layout is not torch.strided:
                return None
            tensors.append(obj)
            strides = torch.empty_like(obj, device="meta").stride()
            return tuple(obj.shape), strides, obj.dtype, obj.is_cpu

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def _unpickle_without_data(data: memoryview, tensors: list[Tensor], device: torch.device) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            shape, strides, dtype, is_cpu = pid
            place = "cpu" if is_cpu else device
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=place))
            return tensors[-1]

    return Unpickler(io.BytesIO(data)).load()
