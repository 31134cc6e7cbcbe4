"""Tensors of which each rank holds a box, and the recipes by which any rank can make its own."""

import sys
from typing import Any

import torch
from torch import Tensor

from shoal._collectives.grid import Grid
from shoal._elastic.arrays import Piece, Recipe
from shoal.runtime.base.errors import StateError
from shoal.runtime.devices import gpus

# A recipe is ("flat", length, dtype, device type), or ("mesh", shape, dtype, the mesh's names,
# sharded dimensions).


class FlatShard:
    """A rank's share of so many elements, with its padding. It is restored as a plain tensor."""

    def __init__(self, tensor: Tensor, share: range, count: int) -> None:
        self.recipe = ("flat", count, tensor.dtype, tensor.device.type)
        self.piece = _without_padding(tensor.detach(), share, count)


def take_apart(value: object, meshes: dict[object, Any]) -> tuple[Recipe, Piece] | None:
    if isinstance(value, FlatShard):
        return value.recipe, value.piece
    module = sys.modules.get("torch.distributed.tensor")
    if not module or not isinstance(value, getattr(module, "DTensor", ())):
        return None
    whole: Any = value
    if odd := [p for p in whole.placements if type(p) not in (module.Shard, module.Replicate)]:
        raise TypeError(f"a DTensor's placements must be Shard or Replicate, not {odd[0]!r}")
    mesh = whole.device_mesh
    names = mesh.mesh_dim_names or mesh.ndim
    if meshes.setdefault(names, mesh) != mesh:
        raise TypeError(
            "its DTensors lie on different meshes; give their dimensions different names"
        )
    dimensions = tuple(getattr(each, "dim", None) for each in whole.placements)
    _, offset = box_of(whole.shape, mesh, whole.placements)
    recipe = ("mesh", tuple(whole.shape), whole.dtype, names, dimensions)
    return recipe, Piece(offset, whole.detach().to_local())


def make_blank(recipe: Recipe, meshes: dict[object, Any]) -> tuple[Tensor, Piece]:
    if recipe[0] == "flat":
        _, count, dtype, device = recipe
        share = Grid().share(count)
        tensor = torch.zeros(len(share), dtype=dtype, device=gpus.place_for(device))
        return tensor, _without_padding(tensor, share, count)
    from torch.distributed.tensor import DTensor, Replicate, Shard

    _, shape, dtype, names, dimensions = recipe
    if (mesh := meshes.get(names)) is None:
        raise StateError(f"the saved state has DTensors on a mesh ({names}) that this one lacks")
    placements = [Replicate() if each is None else Shard(each) for each in dimensions]
    own_shape, offset = box_of(shape, mesh, placements)
    local = torch.empty(own_shape, dtype=dtype, device=gpus.place_for(mesh.device_type))
    strides = torch.empty(shape, device="meta").stride()
    whole = DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=strides)
    return whole, Piece(offset, local)


def box_of(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def _without_padding(tensor: Tensor, share: range, count: int) -> Piece:
    return Piece((share.start,), tensor[: max(0, count - share.start)])
