"""`DistributedOptimizer`, which reduces the gradients as they enter the optimizer's `apply`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

from shoal._collectives.ops import Average, Reducing, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal.keras._backend import backend
from shoal.numpy._leaves import Collective

_ATTRIBUTE = "_shoal_reducer"


class Compression:
    """The dtype in which gradients travel."""

    none = None
    fp16 = "float16"


class _Reducer:
    def __init__(self, collective: Collective, dtype: str | None, scales_local: bool) -> None:
        self._collective, self._dtype, self._scales_local = collective, dtype, scales_local
        self._local: list[Any] = []
        self._is_paused = False

    def register_local_var(self, variable: Any) -> None:
        """Leaves its gradient unreduced."""
        self._local.append(variable)

    def __call__(self, gradients: Iterable[Any], variables: Sequence[Any]) -> list[Any]:
        gradients, local = list(gradients), set(map(id, self._local))
        if self._is_paused or len(gradients) != len(variables):  # Keras has a message for that.
            return gradients
        given = [number for number, each in enumerate(gradients) if each is not None]
        shared = {f"gradient {n}": n for n in given if id(variables[n]) not in local}
        if shared:
            sent = {name: self._compressed(gradients[n]) for name, n in shared.items()}
            for name, each in backend.reduce(self._collective, sent).items():
                gradients[shared[name]] = keras.ops.cast(each, gradients[shared[name]].dtype)
        if self._scales_local and len(shared) < len(given):
            self._divide_by_size(gradients, sorted(set(given) - set(shared.values())))
        return gradients

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        earlier, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = earlier

    def _compressed(self, gradient: Any) -> Any:
        return keras.ops.cast(gradient, self._dtype) if self._dtype else gradient

    def _divide_by_size(self, gradients: list[Any], numbers: list[int]) -> None:
        """The ranks are counted at each step, since a number would be compiled in."""
        counting = Collective("allreduce", "ranks", self._collective.process_set, is_optional=True)
        size = backend.reduce(counting, {"count": keras.ops.ones((), "float32")})["count"]
        for number in numbers:
            gradient = gradients[number]
            gradients[number] = keras.ops.divide(gradient, keras.ops.cast(size, gradient.dtype))


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: str | None = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes the optimizer reduce its gradients over the ranks, before any clipping, and returns it.

    It keeps its class and its state, so a saved model loads without Shoal. The name, devices,
    `sparse_as_dense` and groups are accepted as in Horovod, and not needed.
    """
    optimizer = keras.optimizers.get(optimizer) if isinstance(optimizer, str) else optimizer
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"expected an optimizer of Keras 3, not {type(optimizer).__name__}")
    if _reducer_of(optimizer):
        raise ValueError("this optimizer is distributed already")
    if compression not in (Compression.none, Compression.fp16):
        raise ValueError("compression must be Compression.none or Compression.fp16")
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    how = _reducing(op, gradient_predivide_factor)
    _accumulate(inner, backward_passes_per_step)
    if not average_aggregated_gradients:  # Keras takes the mean of the passes.
        how = how._replace(postscale=how.postscale * backward_passes_per_step)
    collective = Collective(
        "allreduce", "gradients", process_set, how, is_step=True, is_optional=True
    )
    reducer, stock = _Reducer(collective, compression, scale_local_gradients), inner.apply

    @functools.wraps(stock)
    def apply(grads: Any, trainable_variables: Any = None) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        return stock(reducer(grads, inner._trainable_variables if given is None else given), given)

    vars(inner).update({_ATTRIBUTE: reducer, "apply": apply})
    vars(optimizer)["register_local_var"] = reducer.register_local_var
    return optimizer


def PartialDistributedOptimizer(optimizer: Any, *, local_layers: Any = None, **options: Any) -> Any:
    """As `DistributedOptimizer`, but each rank trains the `local_layers` by itself."""
    layers = [local_layers] if isinstance(local_layers, keras.Layer) else list(local_layers or ())
    if not all(isinstance(each, keras.Layer) and each.built for each in layers):
        raise ValueError("local_layers must be Keras layers that have been built")
    optimizer = DistributedOptimizer(optimizer, **options)
    for variable in (each for layer in layers for each in layer.trainable_weights):
        optimizer.register_local_var(variable)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: str | None = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a saved model, and makes its optimizer a distributed one. That keeps its state."""
    objects = {each.__name__: each for each in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=objects)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
        model.jit_compile = model.jit_compile and backend.allows_xla
    return model


def _reducing(op: int, predivide: float) -> Reducing:
    if op not in (Average, Sum):
        raise ValueError("op must be Average or Sum")
    if not predivide > 0 or (predivide != 1 and op != Average):
        raise ValueError("gradient_predivide_factor must be above zero, and needs op=Average")
    return Reducing(op, 1 / predivide, float(predivide))


def _accumulate(optimizer: Any, passes: int) -> None:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes!r}")
    if passes > 1:
        if optimizer.built or optimizer.gradient_accumulation_steps:
            raise ValueError(
                "backward_passes_per_step needs an optimizer that has not been built, and has no "
                "gradient_accumulation_steps"
            )
        optimizer.gradient_accumulation_steps = passes


def _reducer_of(optimizer: Any) -> _Reducer | None:
    return getattr(getattr(optimizer, "inner_optimizer", optimizer), _ATTRIBUTE, None)


def _reduce_before_the_overflow_check() -> None:
    """`compile` may wrap the optimizer in one that skips it on ranks whose gradients overflow."""
    apply, stateless_apply = LossScaleOptimizer.apply, LossScaleOptimizer.stateless_apply

    def reduced(self: Any, grads: Any, variables: Any, go_on: Callable[[Any], Any]) -> Any:
        if not (reducer := _reducer_of(self)):
            return go_on(grads)
        grads = reducer(grads, self._trainable_variables if variables is None else variables)
        with reducer.paused():
            return go_on(grads)

    @functools.wraps(apply)
    def new_apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        given = None if trainable_variables is None else list(trainable_variables)
        return reduced(self, grads, given, lambda each: apply(self, each, given))

    @functools.wraps(stateless_apply)
    def new_stateless_apply(
        self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        def go_on(each: Any) -> Any:
            return stateless_apply(self, optimizer_variables, each, trainable_variables)

        return reduced(self, grads, None, go_on)

    LossScaleOptimizer.apply, LossScaleOptimizer.stateless_apply = new_apply, new_stateless_apply


def _keep_from_xla() -> None:
    """By default, Keras has TensorFlow compile with XLA if the machine has a GPU."""
    stock = keras.Model._resolve_auto_jit_compile
    keras.Model._resolve_auto_jit_compile = lambda m: not _reducer_of(m.optimizer) and stock(m)


_reduce_before_the_overflow_check()
if not backend.allows_xla:
    _keep_from_xla()
