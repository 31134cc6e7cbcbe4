"""Horovod's collectives on plain values, for use between steps. They return NumPy's arrays."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from shoal import numpy as host
from shoal._collectives import dealing, session
from shoal._collectives.ops import Average, Reducing, resolve_op
from shoal._collectives.process_sets import global_process_set
from shoal.keras._optimizer import Compression
from shoal.numpy._arrays import Array
from shoal.numpy._leaves import Collective, Exchange, Leaf, core_dtype


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: str | None = Compression.none,
) -> Any:
    """The default op is Average."""
    array, op = to_host(value), resolve_op(average, op)
    sent = array.astype(compression) if compression and array.dtype.kind == "f" else array
    result = host.allreduce(sent, None, name, op, prescale_factor, postscale_factor)
    return result.astype(array.dtype)[()]


def allgather(value: Any, name: str | None = None) -> Array:
    return host.allgather(to_host(value), name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return host.broadcast(to_host(value), root_rank, name)[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Array:
    result: Array = dealing.scatter(to_host(value), name, Reducing(op), global_process_set, True)
    return result


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    """In place. A worker that starts during elastic training gets its values in `elastic.run`."""
    if session.is_late() or not (variables := list(variables)):
        return
    arrays = [np.array(to_host(each), order="C") for each in variables]
    leaves = [Leaf(f"variable {n}", each.shape, each.dtype.name) for n, each in enumerate(arrays)]
    views = [each.view(core_dtype(each.dtype, is_reduced=False)) for each in arrays]
    Exchange(Collective("broadcast", "variables", root=root_rank), leaves).run(views, views)
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)


def to_host(value: Any) -> Array:
    is_keras = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    return np.asarray(keras.ops.convert_to_numpy(value) if is_keras else value)
