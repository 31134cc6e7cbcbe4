"""The collectives on arrays and pytrees. They work alike inside and outside `jit`."""

import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from shoal._collectives import session
from shoal._collectives.ops import Average, Max, Min, Product, Reducing, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._decentralized.weights import Peers
from shoal.jax import _transforms as _transforms
from shoal.jax._lifetimes import watched
from shoal.jax._primitive import MOVES, collective_p
from shoal.numpy._leaves import Collective, Pairs, core_dtype
from shoal.runtime.base.errors import UnsupportedOpError

Tree = TypeVar("Tree")

_size = watched(session.size)


def allreduce(
    tree: Tree,
    *,
    op: int = Average,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str = "jax",
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns postscale_factor * op(prescale_factor * leaf) over the ranks, for each leaf.

    The leaves are fused, and every rank gets the same bits.
    """
    how = reducing(op, prescale_factor, postscale_factor)
    return apply(Collective("allreduce", name, process_set, how), tree)


def broadcast(
    tree: Tree, root_rank: int, *, name: str = "jax", process_set: ProcessSet = global_process_set
) -> Tree:
    """Returns the root's leaves."""
    root = operator.index(root_rank)
    if root not in members_of(process_set):
        raise ValueError(f"root_rank is {root}, which is not among the ranks")
    return apply(Collective("broadcast", name, process_set, root=root), tree)


def broadcast_parameters(params: Tree, root_rank: int = 0) -> Tree:
    """Returns the root's parameters, or optimizer state. JAX's arrays cannot change in place.

    A worker that starts during elastic training keeps its own, until `elastic.run` replaces them.
    """
    return params if session.is_late() else broadcast(params, root_rank, name="parameters")


def allgather(
    tree: Tree, *, name: str = "jax", process_set: ProcessSet = global_process_set
) -> Tree:
    """Concatenates the ranks' leaves, which have equal shapes, along their first axis.

    A scalar counts as one row.
    """
    return apply(Collective("allgather", name, process_set, size=_count(process_set)), tree)


def reducescatter(
    tree: Tree,
    *,
    op: int = Average,
    name: str = "jax",
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Reduces each leaf, and gives each rank an equal part of its first axis."""
    if op not in (Average, Sum):
        raise UnsupportedOpError("reducescatter takes op=Average or op=Sum")
    size = _count(process_set)
    return apply(Collective("reducescatter", name, process_set, Reducing(op), size=size), tree)


def alltoall(
    tree: Tree, *, name: str = "jax", process_set: ProcessSet = global_process_set
) -> Tree:
    """Sends each rank an equal part of each leaf's first axis, and concatenates what arrives."""
    return apply(Collective("alltoall", name, process_set, size=_count(process_set)), tree)


def neighbor_allreduce(
    tree: Tree,
    self_weight: float | None = None,
    src_weights: Mapping[int, float] | None = None,
    dst_weights: Peers | None = None,
    *,
    name: str = "jax",
) -> Tree:
    """Averages each leaf with the neighbours', by the topology of the moment at which it runs.

    The weights are as in `shoal.torch`. They are Python numbers, and so are compiled in.
    """
    own = None if self_weight is None else float(self_weight)
    weights = own, _pairs(src_weights), _pairs(dst_weights)
    return apply(Collective("neighbor_allreduce", name, weights=weights), tree)


def reducing(op: int, prescale: float = 1.0, postscale: float = 1.0) -> Reducing:
    if op not in (Average, Sum, Min, Max, Product):
        raise UnsupportedOpError(f"op must be Average, Sum, Min, Max or Product, not {op!r}")
    return Reducing(op, float(prescale), float(postscale))


def apply(collective: Collective, tree: Tree) -> Tree:
    found, structure = jax.tree.flatten_with_path(tree)
    if not found:
        return tree
    paths = tuple(jax.tree_util.keystr(path) for path, _ in found)
    leaves = [leaf for _, leaf in found]
    operands = [_operand(collective, *pair) for pair in zip(paths, leaves, strict=True)]
    results = collective_p.bind(*operands, collective=collective, paths=paths)
    restored: Tree = structure.unflatten(
        jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaf)) if is_key(leaf) else result
        for result, leaf in zip(results, leaves, strict=True)
    )
    return restored


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _operand(collective: Collective, path: str, leaf: Any) -> Any:
    kind, what = collective.kind, path or "the operand"
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{kind} takes arrays, but {what} is a {type(leaf).__name__}")
    if kind == "allgather" and not np.shape(leaf):
        leaf = jnp.reshape(leaf, 1)
    if is_key(leaf) and kind in MOVES:
        leaf = jax.random.key_data(leaf)
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
    if is_key(leaf) or core_dtype(dtype, kind not in MOVES) is None:
        raise TypeError(f"{kind} does not support {dtype}, the dtype of {what}")
    if kind == "neighbor_allreduce" and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"a weighted average needs floating-point numbers, but {what} has {dtype}")
    operand = jnp.asarray(leaf)
    if kind in ("reducescatter", "alltoall") and (
        not operand.ndim or len(operand) % collective.size
    ):
        raise ValueError(
            f"{kind} cannot divide the rows of {what}, of shape {operand.shape}, among "
            f"{collective.size} ranks"
        )
    return operand


def _count(process_set: ProcessSet) -> int:
    return _size() if process_set is global_process_set else len(members_of(process_set))


def _pairs(weights: Peers | None) -> Pairs | None:
    if weights is None:
        return None
    given = weights if isinstance(weights, Mapping) else dict.fromkeys(weights, 1.0)
    return tuple((operator.index(rank), float(weight)) for rank, weight in given.items())
