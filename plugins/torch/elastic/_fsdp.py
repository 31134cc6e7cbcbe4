"""What FSDP2 keeps beside its DTensors: its place in a step, and the sizes of its shards."""

import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

# A step sets these, and its end clears them. Each release has only some.
_OF_A_STEP = """
    iter_forward_root post_backward_final_callback_queued post_optim_event _modules_to_run_forward
    all_gather_state reduce_scatter_state reduce_scatter_states post_forward_order
    _last_post_reduce_events _all_gather_result _post_reduce_event _reshard_after_forward_event
    _partial_reduce_output _all_reduce_state _post_forward_indices unsharded_accumulated_grad
    grad_offload_event
""".split()  # noqa: SIM905
_SWITCHES = ("reduce_grads", "all_reduce_grads", "reshard_after_backward", "is_last_backward")


class Switches:
    """A script that accumulates gradients turns these within a step. Newcomers have the first."""

    def __init__(self, states: Iterable[Any]) -> None:
        self._first = weakref.WeakKeyDictionary({each: _switches(each) for each in states})

    def restore(self) -> None:
        for state, switches in self._first.items():
            for part, first in zip(_switched(state), switches, strict=True):
                vars(part).update(first)


def obstacle(state: Any, kept: Collection[int]) -> str:
    """`kept` has the ids of the DTensors that commits have."""
    for group in _groups(state):
        # Older releases keep the factor inside an op.
        has_op = getattr(group, "reduce_scatter_reduce_op", None) is not None
        if has_op or getattr(group, "gradient_divide_factor", None) not in (None, 1):
            return "FSDP's gradient_divide_factor may be meant for one number of ranks"
        if getattr(group.mesh_info, "reduce_scatter_process_group", None):
            return "FSDP has a group of its own for its gradients"
        for each in group.fsdp_params:
            if id(each.sharded_param) not in kept:
                return "a module that FSDP has sharded is not part of the state"
            dim, size = each.fsdp_placement.dim, dist.get_world_size()
            if dim and each.sharded_param.shape[dim] % size:
                return f"FSDP cannot divide a parameter's dimension {dim} among {size} ranks"
    return ""


def forget_step(state: Any) -> None:
    """A fault may have come anywhere in a forward or backward pass."""
    groups = _groups(state)
    for group in groups:
        group._to_sharded()
    for part in (state, *groups):
        part._training_state = type(part._training_state).IDLE
    parameters = [each for group in groups for each in group.fsdp_params]
    for part in (state, state._state_ctx, state._comm_ctx, *groups, *parameters):
        attributes = vars(part)
        for name in attributes.keys() & _OF_A_STEP:
            if isinstance(attributes[name], list | set | dict):
                attributes[name].clear()
            else:
                attributes[name] = False if isinstance(attributes[name], bool) else None


def adopt(state: Any, padded: Mapping[int, Tensor]) -> None:
    """`padded` has each DTensor's new shard, by its id."""
    for group in _groups(state):
        for each in (group, *group.fsdp_params):
            each.mesh_info.__post_init__()
        for each in group.fsdp_params:
            shard = padded[id(each.sharded_param)]
            each.sharded_size = each.sharded_param._local_tensor.shape
            each.contiguous_sharded_stride = shard.stride()
            each.padded_sharded_param_size = shard.shape
            each._sharded_param_data = shard.view(-1)
            # The next all-gather makes these, with room for the new padding.
            each.all_gather_outputs = []
            vars(each).pop("_unsharded_param", None)


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _switched(state: Any) -> list[Any]:
    return [state._state_ctx, *_groups(state)]


def _switches(state: Any) -> list[dict[str, bool]]:
    return [{k: v for k, v in vars(part).items() if k in _SWITCHES} for part in _switched(state)]
