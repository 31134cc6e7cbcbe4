"""Pytrees as commits and bookmarks keep them."""

import contextlib
import copy
import functools
import pickle
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal._elastic.values import STRUCTURE
from shoal.jax._operations import is_key
from shoal.jax._primitive import place_like
from shoal.numpy._leaves import as_stored, as_writable

_UNCHANGING = jax.Array, int, float, complex, str, bytes, np.generic


def has_arrays(value: object) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def capture(tree: object) -> dict[str, Any]:
    """On the CPU, its arrays are views of the live ones."""
    leaves, structure = jax.tree.flatten(tree)
    names, outline, pickled = _described(structure)
    captured, recipes = {}, []
    for name, leaf in zip(names, leaves, strict=True):
        recipe = None
        if isinstance(leaf, jax.Array):
            generator = str(jax.random.key_impl(leaf)) if is_key(leaf) else ""
            is_weak, leaf = not generator and leaf.weak_type, as_writable(_data_of(leaf))
            recipe = leaf.dtype.name, is_weak, generator
        captured[name] = leaf if recipe is None else as_stored(leaf)
        recipes.append(recipe)
    return captured | {STRUCTURE: (outline, pickled, recipes)}


def rebuild(captured: dict[str, Any], present: object) -> Any:
    """With the very structure of `present` if it is alike, so that nothing is compiled again."""
    outline, pickled, recipes = captured[STRUCTURE]
    likes, structure = jax.tree.flatten(present)
    names, own_outline, _ = _described(structure)
    if own_outline != outline and pickled:
        likes, structure = [None] * len(recipes), pickle.loads(pickled)
    elif [*names, STRUCTURE] != list(captured):  # Another release may print it differently.
        raise ValueError(f"it is a {outline}, not a {own_outline}")
    leaves = [leaf for name, leaf in captured.items() if name != STRUCTURE]
    return structure.unflatten(map(_to_device, leaves, recipes, likes))


def is_intact(leaf: object) -> bool:
    """False for an array that was donated, or whose computation has failed."""
    with contextlib.suppress(RuntimeError):
        return jax.block_until_ready(leaf) is leaf
    return False


def blank_like(leaf: Any) -> Any:
    return jnp.zeros(leaf.shape, leaf.dtype)


class Held:
    """A tree as it is now. It waits for the arrays, and raises if their computation has failed.

    On the CPU, XLA does not reuse a donated array while there is a view of it. On a GPU it does,
    so an array is lost then, unless this `copies` it.
    """

    def __init__(self, tree: object, copies: bool = False) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        self._leaves, self._views = [], []
        for leaf in leaves:
            if not isinstance(leaf, _UNCHANGING):
                leaf = copy.deepcopy(leaf)
            elif isinstance(leaf, jax.Array):
                if is_key(leaf) or not _is_on_cpu(leaf.sharding):
                    leaf = (leaf.copy() if copies or is_key(leaf) else leaf).block_until_ready()
                else:
                    self._views.append(np.asarray(leaf))
            self._leaves.append(leaf)

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(each, jax.Array) and each.is_deleted() for each in self._leaves)

    def is_of(self, tree: object) -> bool:
        leaves, structure = jax.tree.flatten(tree)
        return structure == self._structure and all(map(lambda a, b: a is b, leaves, self._leaves))

    def tree(self) -> Any:
        return self._structure.unflatten(
            each if isinstance(each, _UNCHANGING) else copy.deepcopy(each) for each in self._leaves
        )


@functools.cache
def _is_on_cpu(sharding: Any) -> bool:
    return [each.platform for each in sharding.device_set] == ["cpu"]


def _data_of(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _to_device(leaf: Any, recipe: tuple[str, bool, str] | None, like: Any) -> Any:
    if recipe is None:
        return leaf
    dtype, is_weak, generator = jnp.dtype(recipe[0]), *recipe[1:]
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"it has arrays of {dtype}, which need jax_enable_x64")
    host = leaf.view(dtype)
    if is_weak and not host.ndim:
        return jnp.asarray(host.item())
    array = place_like(host, like, may_alias=False)
    return jax.random.wrap_key_data(array, impl=generator) if generator else array


@functools.lru_cache(64)
def _described(structure: Any) -> tuple[list[str], str, bytes | None]:
    """A structure may hold functions, which have other addresses in each process, and no pickle."""
    paths, _ = jax.tree.flatten_with_path(structure.unflatten([0] * structure.num_leaves))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    if len(set(names)) < len(names) or len(names) != structure.num_leaves:
        names = list(map(str, range(structure.num_leaves)))
    pickled = None
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        pickled = pickle.dumps(structure)
    return names, re.sub(r" at 0x\w+", "", str(structure)), pickled
