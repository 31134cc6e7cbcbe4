"""Keras on TensorFlow. Gradients on a GPU go through host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shoal.keras._base import Backend, Held
from shoal.numpy._arrays import Array
from shoal.numpy._leaves import Collective, Exchange, Leaf, as_writable, core_dtype


class _Held:
    """TensorFlow copies a variable before changing it, if a tensor still has its memory."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._values = [each.value.read_value() for each in variables]

    def is_whole(self, is_script_paused: bool) -> bool:
        return True

    def values(self) -> list[Any]:
        return self._values


class _TensorFlow(Backend):
    allows_xla = False

    def reduce(self, collective: Collective, tensors: dict[str, Any]) -> dict[str, Any]:
        if tf.__internal__.get_enclosing_xla_context():
            raise ValueError(
                "TensorFlow cannot compile Shoal's collectives with XLA; give jit_compile=False"
            )
        dense = list(map(tf.convert_to_tensor, tensors.values()))
        leaves = [
            Leaf(n, tuple(x.shape), x.dtype.name) for n, x in zip(tensors, dense, strict=True)
        ]
        exchange = Exchange(collective, leaves)

        def run(*inputs: Array) -> list[Array]:
            outputs = [np.empty(each.shape, each.dtype) for each in inputs]
            exchange.run(list(map(_for_core, inputs)), list(map(_for_core, outputs)))
            return outputs

        # It is stateful, so a graph runs such calls in the order in which they were made.
        results = tf.nest.flatten(tf.numpy_function(run, dense, [each.dtype for each in dense]))
        shaped = (tf.ensure_shape(r, each.shape) for r, each in zip(results, dense, strict=True))
        return dict(zip(tensors, shaped, strict=True))

    def hold(self, variables: Sequence[Any]) -> Held:
        return _Held(variables)


def _for_core(array: Array) -> Any:
    return as_writable(array).view(core_dtype(array.dtype, is_reduced=True))


backend = _TensorFlow()
