"""The collectives under `grad`, `jvp` and `vmap`.

Each is linear in all ranks' inputs together. So a gradient is that of the sum of all ranks' losses,
as with JAX's own collectives.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from shoal._collectives.ops import Average, Reducing, Sum
from shoal.jax._primitive import collective_p
from shoal.numpy._leaves import Collective, Kind

_TRANSPOSED: dict[Kind, Kind] = {
    "broadcast": "reduce",
    "reduce": "broadcast",
    "allgather": "reducescatter",
    "reducescatter": "allgather",
}
_Paths = tuple[str, ...]


def _on_some(
    values: Sequence[Any], chosen: Sequence[bool], collective: Collective, paths: _Paths
) -> list[Any]:
    """None for the others."""
    numbers = [number for number, is_chosen in enumerate(chosen) if is_chosen]
    operands, own_paths = [values[n] for n in numbers], tuple(paths[n] for n in numbers)
    results = (
        collective_p.bind(*operands, collective=collective, paths=own_paths) if numbers else ()
    )
    by_number = dict(zip(numbers, results, strict=True))
    return [by_number.get(number) for number in range(len(values))]


def _jvp(primals: Any, tangents: Any, *, collective: Collective, paths: _Paths) -> Any:
    if collective.how.op not in (Average, Sum):
        raise NotImplementedError("only an allreduce with op=Average or op=Sum has a derivative")
    results = collective_p.bind(*primals, collective=collective, paths=paths)
    chosen = [not isinstance(each, ad.Zero) for each in tangents]
    moved = _on_some(tangents, chosen, dataclasses.replace(collective, is_step=False), paths)
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [
        zero if each is None else each for each, zero in zip(moved, zeros, strict=True)
    ]


def _transpose(cotangents: Any, *operands: Any, collective: Collective, paths: _Paths) -> Any:
    """Zeros are sent too, since another rank's may not be zero."""
    kind = _TRANSPOSED.get(collective.kind, collective.kind)
    transposed = dataclasses.replace(collective, kind=kind, is_reversed=not collective.is_reversed)
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    if kind == "allgather":  # It has no arithmetic of its own.
        op, before, after = collective.how
        factor = before * after / (collective.size if op == Average else 1)
        cotangents = [each * factor for each in cotangents]
        transposed = dataclasses.replace(transposed, how=Reducing(Sum))
    return _on_some(cotangents, list(map(ad.is_undefined_primal, operands)), transposed, paths)


def _batch(operands: Any, axes: Any, *, collective: Collective, paths: _Paths) -> Any:
    """One call serves the whole batch."""
    # Where the shapes depend on the size, the ranks' parts lie along the first axis.
    place = 1 if collective.size else 0
    pairs = list(zip(operands, axes, strict=True))
    moved = [each if axis is None else jnp.moveaxis(each, axis, place) for each, axis in pairs]
    results = collective_p.bind(*moved, collective=collective, paths=paths)
    return results, [None if axis is None else place for axis in axes]


ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose
batching.primitive_batchers[collective_p] = _batch
