"""Shoal's forms of torch.distributed's functions that leave no room for a backend in Python.

Each has the name of the function that it stands in for, and gets that one as its first argument.
"""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shoal._collectives import session
from shoal.torch._backend.group import Group
from shoal.torch._backend.profiling import tensors_in

# The methods that take tensors, under the names of any release.
_OPERATIONS = """
    allreduce allreduce_coalesced reduce broadcast allgather allgather_coalesced all_gather_single
    all_gather_single_coalesced _allgather_base allgather_into_tensor_coalesced reduce_scatter
    reduce_scatter_single reduce_scatter_single_coalesced _reduce_scatter_base
    reduce_scatter_tensor_coalesced all_to_all_single alltoall_base alltoall gather scatter send
    recv recv_anysource
""".split()  # noqa: SIM905


def monitored_barrier(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """torch refuses any backend but Gloo."""
    given = _by_name(original, arguments, options)
    if not isinstance(group := given["group"] or dist.group.WORLD, Group):
        return original(*arguments, **options)
    timeout = given["timeout"]
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    return group.monitored_barrier(timeout, given["wait_all_ranks"])


def split_group(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """torch splits only a group that is bound to an accelerator."""
    given = _by_name(original, arguments, options)
    if not isinstance(parent := given["parent_pg"] or dist.group.WORLD, Group):
        return original(*arguments, **options)
    splits = [sorted(each) for each in given["split_ranks"] or ()]
    named = [rank for each in splits for rank in each]
    if not (splits and all(splits)) or len(set(named) & set(range(parent.size()))) < len(named):
        raise ValueError(
            f"split_ranks must be lists of the parent group's ranks 0 to {parent.size() - 1}, "
            f"with no list empty and no rank twice, not {given['split_ranks']}"
        )
    # Ranks outside the parent do not call, so torch's count of groups cannot give the name.
    name = f"{parent.group_name}/split {next(parent.split_numbers)}"
    if not (own := next((each for each in splits if parent.rank() in each), None)):
        return None
    members = [dist.get_global_rank(parent, rank) for rank in own]
    backend, store = c10d._world.pg_map[parent]
    group, _ = c10d._new_process_group_helper(
        len(own),
        own.index(parent.rank()),
        members,
        given.get("backend") or backend,
        store,
        cast(Any, f"{name}/{own[0]}"),
        timeout=given["timeout"] or c10d._get_default_timeout(dist.Backend(backend)),
        group_desc=given["group_desc"],
    )
    c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(members)}
    return group


def _new_process_group_helper(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Makes a mix such as "cpu:shoal,cuda:nccl". torch would drop all of it but Shoal's group."""
    given = _by_name(original, arguments, options)
    config = c10d.BackendConfig(given["backend"])
    by_device = config.get_device_backend_map()
    if ":" not in given["backend"] or "shoal" not in by_device.values():
        return original(*arguments, **options)
    group, store = original(**given | {"backend": dist.Backend("shoal"), "backend_options": None})
    if not isinstance(group, Group):
        return group, store
    c10d._world.pg_map[group] = given["backend"], store
    c10d._world.pg_backend_config[group] = str(config)
    others = {d: each for d, each in by_device.items() if each != "shoal" and _is_present(d)}
    # Another backend's waits would outlast a fault.
    if others and not session.is_elastic():
        rest = ",".join(map(":".join, others.items()))
        own = {"backend": rest, "group_name": f"{given['group_name']}/{rest}", "pg_tag": None}
        if given["device_id"] and given["device_id"].type not in others:
            own["device_id"] = None
        partner, _ = original(**given | own)
        members = given["global_ranks_in_group"] or range(group.size())
        c10d._world.pg_group_ranks[partner] = {rank: place for place, rank in enumerate(members)}
        _share_out(group, partner, frozenset(others))
    return group, store


def _is_present(device_type: str) -> bool:
    return hasattr(torch, device_type) and getattr(torch, device_type).is_available()


def _share_out(group: Group, partner: dist.ProcessGroup, device_types: frozenset[str]) -> None:
    """Gives the partner the calls on those devices. Other groups are spared the question."""

    def choose(name: str, *arguments: Any, **options: Any) -> Any:
        tensors = tensors_in([*arguments, *options.values()])
        if tensors and tensors[0].device.type in device_types:
            return getattr(partner, name)(*arguments, **options)
        return getattr(Group, name)(group, *arguments, **options)

    group.partner = partner
    for name in _OPERATIONS:
        if hasattr(partner, name):
            setattr(group, name, functools.partial(choose, name))


def _by_name(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **options)
    bound.apply_defaults()
    return bound.arguments
