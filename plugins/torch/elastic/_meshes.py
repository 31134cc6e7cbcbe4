"""Lays DTensors, their meshes and FSDP2 out for a new generation, in the objects that exist.

torch keeps no list of these, and any of them may have been copied, so the collector's list serves.
The new shards are blank: a commit fills them.
"""

import gc
import sys
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, _redistribute
from torch.distributed.tensor._collective_utils import MeshTopoInfo
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from shoal._elastic.packing import Packed
from shoal.runtime.devices import gpus
from shoal.torch._backend.group import LastingGroup
from shoal.torch._internals import is_wrapper_subclass
from shoal.torch.elastic import _fsdp
from shoal.torch.elastic._shards import box_of

_TESTED = ("2.6", "2.13")
# These divide their values by rank in a way that only their constructors know.
_BOUND = {
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed.optim": "ZeroRedundancyOptimizer",
}
_FSDP = {"torch.distributed.fsdp._fully_shard._fsdp_state": "FSDPState"}


class Meshes:
    """Make it as `elastic.run` begins, when all that exists is the script's and none a step's."""

    def __init__(self, packed: Packed) -> None:
        found = _Found(packed)
        self._obstacle = found.obstacle_at_entry()
        if self._obstacle:
            del found
            gc.collect()
            found = _Found(packed)
            self._obstacle = found.obstacle_at_entry()
        self.are_any = bool(found.meshes or self._obstacle)
        self._switches = _fsdp.Switches(found.states)

    def renew(self, packed: Packed) -> str:
        """Or says why the script must make them anew."""
        if self._obstacle:
            return self._obstacle
        found = _Found(packed)
        if obstacle := found.obstacle():
            return obstacle
        for state in found.states:
            _fsdp.forget_step(state)
        self._switches.restore()
        for mesh in found.meshes:
            _renew_mesh(mesh)
        _forget_layouts(found.specs, {each.device_type for each in packed.meshes.values()})
        padded = {}
        for aliases in found.kept.values():
            padded.update(dict.fromkeys(map(id, aliases), _lay_out(aliases)))
        for state in found.states:
            _fsdp.adopt(state, padded)
        for tensor in found.others:
            if not (_is_of_job(tensor.device_mesh) and tensor.placements[0].is_replicate()):
                tensor.__class__ = _Outdated
        return ""


class _Found:
    """What exists now. The DTensors whose memory the state keeps are apart from the others."""

    def __init__(self, packed: Packed) -> None:
        fsdp, bound = _imported(_FSDP), _imported(_BOUND)
        objects = _instances(DTensor, DeviceMesh, DTensorSpec, *fsdp, *bound)
        if not set(map(id, packed.meshes.values())) <= set(map(id, objects)):
            gc.unfreeze()  # The script has hidden them.
            objects = _instances(DTensor, DeviceMesh, DTensorSpec, *fsdp, *bound)
        self.meshes, self.specs, self.states, self._bound, tensors = (
            [each for each in objects if isinstance(each, kind)]
            for kind in (DeviceMesh, DTensorSpec, fsdp, bound, DTensor)
        )
        self._packed = packed
        pieces = packed.pieces.values() if packed.meshes else ()
        self.kept: dict[object, list[Any]] = {_memory(each.array): [] for each in pieces}
        self.others: list[Any] = []
        for tensor in filter(_has_values, tensors):
            self.kept.get(_memory(cast(DTensor, tensor)._local_tensor), self.others).append(tensor)

    def obstacle_at_entry(self) -> str:
        if self._bound:
            return f"{type(self._bound[0]).__name__} is made for one set of ranks"
        if self.others:
            return f"a DTensor of shape {list(self.others[0].shape)} is not part of the state"
        return _odd_mesh(self.meshes)

    def obstacle(self) -> str:
        if not isinstance(dist.group.WORLD, LastingGroup):
            return 'the default group\'s backend is not "shoal"'
        if not is_torch_known():
            return f"torch {torch.__version__} is not known to take new shards in place"
        if odd := _odd_mesh(self._packed.meshes.values()):
            return odd
        if not all(self.kept.values()):
            return "the state has shards that are copies, or not those of plain DTensors"
        kept = {id(tensor) for aliases in self.kept.values() for tensor in aliases}
        return next(filter(None, (_fsdp.obstacle(each, kept) for each in self.states)), "")


class _Outdated(DTensor):
    """What becomes of a DTensor that no commit has. Its shard has no place in the new job."""

    __slots__: ClassVar = []  # type: ignore[misc]

    @classmethod
    def __torch_function__(cls, *arguments: object, **options: object) -> NoReturn:
        raise ValueError(
            "this DTensor is from before a resize; put it into the state, or make it anew in "
            "elastic.run"
        )

    _local_tensor = property(__torch_function__.__func__)  # type: ignore[attr-defined]

    def __repr__(self) -> str:  # type: ignore[override]
        return "DTensor(from before a resize)"


def is_torch_known() -> bool:
    return ".".join(torch.__version__.split(".")[:2]) in _TESTED


def _imported(classes: dict[str, str]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in classes.items())
    return tuple(filter(None, found))


def _instances(*kinds: type) -> list[Any]:
    """By exact type, which is several times quicker than `isinstance`."""
    family = list(kinds)
    for kind in family:
        family += type.__subclasses__(kind)
    wanted = set(family) - {_Outdated}
    return [each for each in gc.get_objects() if type(each) in wanted]


def _has_values(tensor: Any) -> bool:
    return not (tensor.is_meta or isinstance(tensor._local_tensor, FakeTensor))


def _memory(local: Tensor) -> object:
    if is_wrapper_subclass(local):
        return object()
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()


def _is_of_job(mesh: Any) -> bool:
    """The default group has the same name in every generation."""
    older = [each[-1] for each in getattr(mesh, "_dim_group_infos", ())]
    names = getattr(mesh, "_dim_group_names", older)
    return dist.group.WORLD is not None and names == [dist.group.WORLD.group_name]


def _odd_mesh(meshes: Iterable[Any]) -> str:
    odd = sorted(list(each.shape) for each in meshes if not _is_of_job(each))
    return f"a device mesh of shape {max(odd, key=len)} has groups of its own" if odd else ""


def _renew_mesh(mesh: Any) -> None:
    if not _is_of_job(mesh):  # The training function made it. New groups will take those names.
        for name in ("_dim_group_names", "_dim_group_infos"):
            vars(mesh).pop(name, None)
        return
    ranks = list(range(dist.get_world_size()))
    fresh = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=mesh.mesh_dim_names)
    vars(mesh).clear()
    vars(mesh).update(vars(fresh))


def _forget_layouts(specs: list[Any], device_types: set[str]) -> None:
    """DTensor caches shapes by mesh, and for each thread. An accelerator's backward has its own."""

    def forget(_: Tensor) -> None:
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", tuple)()

    _redistribute._gen_transform_infos.cache_clear()
    MeshTopoInfo.build_from_mesh.cache_clear()
    getattr(_redistribute, "_planner_cache", {}).clear()
    for spec in specs:
        spec._hash = None
    for device_type in {"cpu", *device_types}:
        probe: Any = torch.zeros((), device=gpus.place_for(device_type), requires_grad=True)
        probe.register_hook(forget)
        probe.backward()
    # Compiled graphs have ranks and sizes as constants.
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def _lay_out(aliases: list[Any]) -> Tensor:
    """Gives them one new shard. Returns it with the padding that FSDP wants."""
    first = aliases[0]
    shape, _ = box_of(first.shape, first.device_mesh, first.placements)
    room = list(shape)
    if room and first.placements[0] == Shard(0):
        room[0] = -(-first.shape[0] // first.device_mesh.size())
    old = first._local_tensor
    padded = torch.empty(room, dtype=old.dtype, device=old.device, pin_memory=old.is_pinned())
    local = padded
    if room:
        local = padded[: shape[0]]
        padded[shape[0] :].zero_()
    for tensor in aliases:
        tensor._local_tensor = local
        if tensor.is_leaf:
            tensor.grad = None
    return padded
