"""The zero gradients that `broadcast_optimizer_state` leaves, which Horovod's scripts look at.

They are taken back before backward or a step meets them, so that training is as without them.
"""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from shoal.torch._optimizers.arguments import parameters_of

# For each parameter, its zeros and the registration of its hook.
_placed = WeakIdKeyDictionary()


def place(optimizer: Optimizer, sparse_weights: frozenset[Tensor]) -> None:
    for parameter, _ in parameters_of(optimizer):
        if parameter.requires_grad and parameter.grad is None:
            withdraw([parameter])
            is_sparse = parameter in sparse_weights
            parameter.grad = sparse_zeros(parameter) if is_sparse else torch.zeros_like(parameter)
            hook = functools.partial(_before_accumulating, weakref.ref(parameter))
            registration = parameter.register_hook(unserializable_hook(hook))
            _placed[parameter] = weakref.ref(parameter.grad), registration


def withdraw(parameters: Iterable[Tensor]) -> None:
    """Zeros that the script has written to stay."""
    for parameter in parameters if _placed else ():
        if entry := _placed.pop(parameter, None):
            zeros, registration = entry
            registration.remove()
            if (gradient := parameter.grad) is not None and gradient is zeros():
                parameter.grad = gradient if gradient.any() else None


def sparse_zeros(parameter: Tensor) -> Tensor:
    rows = parameter.new_empty((1, 0), dtype=torch.int64), parameter.detach()[:0].clone()
    return torch.sparse_coo_tensor(*rows, parameter.shape, check_invariants=True)


def _before_accumulating(reference: "weakref.ref[Tensor]", gradient: Tensor) -> None:
    if (parameter := reference()) is not None:
        withdraw([parameter])


def _before_step(optimizer: Optimizer, arguments: object, options: object) -> None:
    if not torch.compiler.is_compiling():
        withdraw(each for each, _ in parameters_of(optimizer))


register_optimizer_step_pre_hook(_before_step)
