"""`DistributedOptimizer`, for Optax."""

from typing import Any

from shoal._collectives.ops import Average, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal._frameworks import require
from shoal.jax._operations import apply, reducing
from shoal.numpy._leaves import Collective


def DistributedOptimizer(
    optimizer: Any, *, op: int = Average, process_set: ProcessSet = global_process_set
) -> Any:
    """Returns an Optax transformation that first reduces the gradients, in one fused call.

    Its state is that of `optimizer`, so a checkpoint loads without Shoal.
    """
    require("jax", "optax")
    import optax

    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"expected an Optax transformation, such as optax.adam(1e-3), not {optimizer!r}"
        )
    if op not in (Average, Sum):
        raise ValueError("op must be Average or Sum")
    inner = optax.with_extra_args_support(optimizer)
    collective = Collective(
        "allreduce", "gradients", process_set, reducing(op), is_step=True, is_optional=True
    )

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return inner.update(apply(collective, updates), state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)
