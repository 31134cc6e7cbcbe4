"""The strategies that reduce each gradient over the ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from shoal._common import session
from shoal._common.ops import Average
from shoal._common.process_sets import ProcessSet, global_process_set
from shoal.torch._compression import Compression, Compressor
from shoal.torch._grouped import sparse_allreduce_async
from shoal.torch._optimizers.base import SYNCHRONIZE_FIRST
from shoal.torch._optimizers.hooks import ExtraPassWarning, Finish, Strategy
from shoal.torch._tensors import collectives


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

    def start(self, parameter: Tensor, name: str) -> Finish:
        if self.process_set is not global_process_set and self.process_set.included() is False:
            return lambda: None
        if parameter.grad is None:
            parameter.grad = self._zeros(parameter, name)
        gradient = parameter.grad
        if gradient.is_cpu or gradient.is_sparse:
            self._previous[name] = gradient
        if not gradient.is_sparse:
            finish = self._start_dense(gradient, name)
        elif self.sparse_as_dense:
            dense = self._start_dense(gradient.to_dense(), name)
            finish = lambda: dense().to_sparse(gradient.sparse_dim())  # noqa: E731
        else:
            finish = sparse_allreduce_async(gradient, name, self.op, self.process_set)
        return lambda: setattr(parameter, "grad", finish())

    def on_extra_pass(self, name: str) -> None:
        raise AssertionError(
            f"the gradient of {name} was computed more than backward_passes_per_step "
            f"({self.passes_per_step}) times before step(). Raise that number to accumulate "
            "gradients. If checkpointed segments share this parameter, checkpoint with "
            "use_reentrant=False"
        )

    def _zeros(self, parameter: Tensor, name: str) -> Tensor:
        """Sparse if the other ranks' gradients are, since those take another collective."""
        if name not in self._previous and parameter in self.sparse_weights:
            rows = parameter.new_empty((1, 0), dtype=torch.int64), parameter.detach()[:0].clone()
            return torch.sparse_coo_tensor(*rows, parameter.shape, check_invariants=True)
        return torch.zeros_like(self._previous.get(name, parameter), dtype=parameter.dtype)

    def _start_dense(self, gradient: Tensor, name: str) -> Callable[[], Tensor]:
        data, context = self.compression.compress(gradient)
        how = (self.op, 1 / self.predivide, self.predivide, self.process_set)
        handle, version = collectives.allreduce_async_(data, None, name, *how), gradient._version

        def finish() -> Tensor:
            reduced = session.queue.wait(handle)
            if gradient._version != version:
                raise AssertionError(
                    f"the gradient of {name} was changed while it was being reduced. "
                    + SYNCHRONIZE_FIRST
                )
            result = self.compression.decompress(reduced, context)
            if result is not gradient:
                gradient.detach().copy_(result)
            return gradient

        return finish


def sparse_weights_of(models: list[nn.Module]) -> frozenset[Tensor]:
    """A weight that another module shares, as a language model's head does, gets a dense sum."""
    modules = [module for model in models for module in model.modules()]
    sparse = [m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]
    shared = (p for m in modules if sparse and m not in sparse for p in m.parameters(recurse=False))
    return frozenset(each.weight for each in sparse).difference(shared)


class MeanOfCopies(ExtraPassWarning, Reduction):
    """BlueFog lets a pass too many go by, so autograd must not find the data that is in flight."""

    def _start_dense(self, gradient: Tensor, name: str) -> Callable[[], Tensor]:
        return super()._start_dense(gradient.detach().clone(), name)
