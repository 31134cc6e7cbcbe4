"""The strategies that reduce each gradient over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor, nn

from shoal._collectives import session, uneven
from shoal._collectives.ops import Average
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal.torch import _quantized
from shoal.torch._compression import Compression, Compressor, Quantizer
from shoal.torch._grouped import sparse_allreduce_async
from shoal.torch._internals import version_of
from shoal.torch._optimizers.base import SYNCHRONIZE_FIRST
from shoal.torch._optimizers.hooks import ExtraPassWarning, Finish, ParameterHook, Strategy
from shoal.torch._optimizers.placeholders import sparse_zeros
from shoal.torch._tensors import collectives

if TYPE_CHECKING:
    from shoal.torch._optimizers.reducing import Reducing


class GradientChanged(AssertionError):
    pass


@dataclass(eq=False)
class Reduction(Strategy):
    """Reduces each gradient in place, where autograd left it. A missing one counts as zeros."""

    passes_per_step: int
    compression: Compressor = Compression.none
    op: int = Average
    predivide: float = 1.0
    sparse_as_dense: bool = False
    process_set: ProcessSet = global_process_set
    sparse_weights: frozenset[Tensor] = frozenset()
    # Each gradient is kept until its successor exists. If zero_grad() freed them all at once,
    # malloc would return the memory to the kernel, and faulting it in again takes longer than
    # reducing it.
    _previous: dict[str, Tensor] = field(default_factory=dict)
    optimizer: "Callable[[], Reducing | None]" = lambda: None
    forgets_cleared_passes = True
    # The parameters that are still to start in this round.
    _unstarted = 0
    # Whether a dense gradient is reduced as a copy, which nothing can change meanwhile.
    sends_copies: ClassVar[bool] = False

    def blank(self) -> Self:
        return replace(self, sparse_weights=frozenset(), _previous={}, optimizer=lambda: None)

    def before_backward(self, hook: ParameterHook) -> None:
        if optimizer := self.optimizer():
            optimizer._discard_if_cleared(but_for=hook)

    def before_start(self, hook: ParameterHook) -> None:
        if not self._unstarted and (optimizer := self.optimizer()):
            self._unstarted = optimizer._open_round(hook)
        self._unstarted -= 1
        if not self._unstarted and (optimizer := self.optimizer()):
            optimizer._call_roll_early(hook)

    def forget(self) -> None:
        self._unstarted = 0

    def start(self, parameter: Tensor, name: str) -> Finish:
        if self.process_set is not global_process_set and self.process_set.included() is False:
            return lambda: None
        if parameter.grad is None:
            parameter.grad = self._zeros(parameter, name)
        gradient = parameter.grad
        is_sparse, version = gradient.is_sparse, version_of(gradient)
        if gradient.is_cpu or is_sparse:
            self._previous[name] = gradient
        if not is_sparse:
            target = gradient.detach().clone() if self.sends_copies else gradient
            reduced = self._start_dense(target, name)
        elif self.sparse_as_dense:
            dense = self._start_dense(gradient.to_dense(), name)
            reduced = lambda: dense().to(gradient.dtype).to_sparse(gradient.sparse_dim())  # noqa: E731
        else:
            reduced = sparse_allreduce_async(gradient, name, self.op, self.process_set)

        def finish() -> None:
            result = reduced()
            is_changed = parameter.grad is not gradient or version_of(gradient) != version
            if is_changed and not self.sends_copies:
                raise GradientChanged(
                    f"the gradient of {name} was changed while it was being reduced. "
                    + SYNCHRONIZE_FIRST
                )
            if not is_sparse and result is not target:
                target.detach().copy_(result)
            if is_sparse or self.sends_copies:
                parameter.grad = result if is_sparse else target

        return finish

    def on_extra_pass(self, name: str) -> None:
        raise AssertionError(
            f"the gradient of {name} was computed more than backward_passes_per_step "
            f"({self.passes_per_step}) times before step(). Raise that number to accumulate "
            "gradients, or drop the earlier ones with optimizer.zero_grad(). If checkpointed "
            "segments share this parameter, checkpoint with use_reentrant=False"
        )

    def _zeros(self, parameter: Tensor, name: str) -> Tensor:
        """Sparse if the other ranks' gradients are, since those take another collective."""
        if name not in self._previous and parameter in self.sparse_weights:
            return sparse_zeros(parameter)
        return torch.zeros_like(self._previous.get(name, parameter), dtype=parameter.dtype)

    def _start_dense(self, gradient: Tensor, name: str) -> Callable[[], Tensor]:
        compression = self.compression
        if isinstance(compression, Quantizer):
            uneven.obstacles[self] = "an optimizer's gradients are quantised"
            if _quantized.is_worth_quantizing(gradient):
                factor = 1 / session.size() if self.op == Average else 1
                return _quantized.start_allreduce(gradient, compression.codec, factor, name)
            compression = Compression.none
        data, context = compression.compress(gradient)
        how = (self.op, 1 / self.predivide, self.predivide, self.process_set)
        handle = collectives.allreduce_async_(data, None, name, *how)
        return lambda: compression.decompress(session.queue.wait(handle), context)


def sparse_weights_of(models: list[nn.Module]) -> frozenset[Tensor]:
    """A weight that another module shares, as a language model's head does, gets a dense sum."""
    modules = [module for model in models for module in model.modules()]
    sparse = [m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]
    shared = (p for m in modules if sparse and m not in sparse for p in m.parameters(recurse=False))
    return frozenset(each.weight for each in sparse).difference(shared)


class MeanOfCopies(ExtraPassWarning, Reduction):
    """BlueFog lets a pass too many go by, so autograd must not find the data that is in flight."""

    sends_copies = True
