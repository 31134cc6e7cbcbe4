"""The one JAX primitive behind all collectives, and how it runs.

Its effect is ordered, so neither JAX nor XLA drops, repeats or reorders a call. On the CPU, XLA
hands over its own buffers. On a GPU, it copies them to the host and back.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from shoal._collectives.heap import keep_freed_memory
from shoal.jax import _internals
from shoal.numpy._arrays import Array
from shoal.numpy._leaves import Collective, Exchange, Leaf, as_writable, core_dtype
from shoal.runtime import _core

_TARGET = "shoal_collective"
# Leaves are fused up to this size. With all in one call, XLA would have to hold every gradient at
# once, in memory that is mapped anew for each step.
_BUCKET_BYTES = 4 << 20
MOVES = "broadcast", "allgather", "alltoall"


class _Ordering(core.Effect):
    def __repr__(self) -> str:
        return "Shoal's collectives (give each rank one device)"


_ordering = _Ordering()
_internals.declare_ordered(_Ordering)
_internals.keep_token_in_place(_ordering)
collective_p = core.Primitive(_TARGET)
collective_p.multiple_results = True


def result_shape(collective: Collective, shape: tuple[int, ...]) -> tuple[int, ...]:
    if collective.kind == "allgather":
        return shape[0] * collective.size, *shape[1:]
    if collective.kind == "reducescatter":
        return shape[0] // collective.size, *shape[1:]
    return shape


class _Call:
    """A collective with its operands' shapes and dtypes."""

    def __init__(
        self, operands: Sequence[Any], collective: Collective, paths: Sequence[str]
    ) -> None:
        self.keeps_rows = not collective.size
        self._dtypes = [each.dtype for each in operands]
        as_core = [core_dtype(each, collective.kind not in MOVES) for each in self._dtypes]
        self._inputs = [(each.shape, dtype) for each, dtype in zip(operands, as_core, strict=True)]
        self._outputs = [(result_shape(collective, shape), dtype) for shape, dtype in self._inputs]
        leaves = zip(paths, operands, strict=True)
        self._exchange = Exchange(collective, [Leaf(p, x.shape, x.dtype.name) for p, x in leaves])

    def buckets(self) -> Iterator[slice]:
        first = total = 0
        for end, each in enumerate(self._inputs, 1):
            total += _size(each)
            if total >= _BUCKET_BYTES or end == len(self._inputs):
                yield slice(first, end)
                first, total = end, 0

    def target(self, bucket: slice) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
        """A function for XLA's buffers, and their sizes."""
        taken, given = self._inputs[bucket], self._outputs[bucket]

        def run(inputs: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
            self._exchange.run(_views(taken, inputs), _views(given, outputs), bucket.start)

        return run, tuple(map(_size, taken)), tuple(map(_size, given))

    def on_arrays(self, *operands: Any) -> list[Array]:
        # The core's memory is aligned, so that JAX can adopt it.
        memory = [memoryview(_core.Gathered(_size(each), 0)) for each in self._outputs]
        pairs, outputs = zip(operands, self._inputs, strict=True), _views(self._outputs, memory)
        self._exchange.run([as_writable(x).view(dtype) for x, (_, dtype) in pairs], outputs)
        return [each.view(dtype) for each, dtype in zip(outputs, self._dtypes, strict=True)]


def _size(described: tuple[tuple[int, ...], Any]) -> int:
    return math.prod(described[0]) * int(described[1].itemsize)


def _views(described: Sequence[tuple[Any, Any]], memory: Sequence[memoryview]) -> list[Array]:
    return [np.ndarray(*each, view) for each, view in zip(described, memory, strict=True)]


def place_like(array: Array, like: Any, **options: Any) -> Any:
    is_placed = isinstance(like, jax.Array) and like.committed
    return jax.device_put(array, like.sharding if is_placed else None, **options)


def _run_now(*operands: Any, collective: Collective, paths: tuple[str, ...]) -> list[Any]:
    jax.effects_barrier()
    results = _Call(operands, collective, paths).on_arrays(*operands)
    return [place_like(*pair) for pair in zip(results, operands, strict=True)]


def _describe(*operands: Any, collective: Collective, paths: tuple[str, ...]) -> tuple[Any, Any]:
    shapes = [(result_shape(collective, each.shape), each.dtype) for each in operands]
    return [jax.core.ShapedArray(*each) for each in shapes], {_ordering}


# A compiled program names its calls by their places in this list.
_targets: list[Any] = []


def _lower_for_cpu(context: Any, *operands: Any, **parameters: Any) -> Any:
    call, token = _Call(context.avals_in, **parameters), context.tokens_in.get(_ordering)
    results = []
    for bucket in call.buckets():
        _targets.append(target := call.target(bucket))
        if sum(target[1]) >= _BUCKET_BYTES:
            keep_freed_memory(on_all_threads=True)
        # A result such as a gradient is overwritten. XLA would have to copy an argument first.
        are_spare = [not isinstance(each, mlir.ir.BlockArgument) for each in operands[bucket]]
        in_place = {n: n for n, is_spare in enumerate(are_spare) if is_spare and call.keeps_rows}
        lower = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, operand_output_aliases=in_place)
        part = context.replace(
            avals_in=[*context.avals_in[bucket], _internals.TOKEN],
            avals_out=[*context.avals_out[bucket], _internals.TOKEN],
        )
        *some, token = lower(part, *operands[bucket], token, target=np.int64(len(_targets) - 1))
        results += some
    _pass_on(context, token)
    return results


def lower_through_host(context: Any, *operands: Any, **parameters: Any) -> Any:
    call, token = _Call(context.avals_in, **parameters), context.tokens_in.get(_ordering)
    results, token, _ = mlir.emit_python_callback(
        *(context, call.on_arrays, token, list(operands), context.avals_in, context.avals_out),
        has_side_effect=True,
        returns_token=True,
    )
    _pass_on(context, token)
    return results


def _pass_on(context: Any, token: Any) -> None:
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_ordering: token})))


def _refuse(context: Any, *_: Any, **__: Any) -> None:
    platforms = " or ".join(context.module_context.platforms)
    raise NotImplementedError(f"inside jit, Shoal's collectives need a CPU or GPU, not {platforms}")


jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(_targets), platform="cpu")
collective_p.def_impl(_run_now)
collective_p.def_effectful_abstract_eval(_describe)
mlir.register_lowering(collective_p, _refuse)
mlir.register_lowering(collective_p, _lower_for_cpu, platform="cpu", cacheable=False)
for _platform in ("cuda", "rocm"):
    mlir.register_lowering(collective_p, lower_through_host, platform=_platform, cacheable=False)
