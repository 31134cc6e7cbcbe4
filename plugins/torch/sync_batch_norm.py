"""Batch normalization with the statistics of all ranks' batches together."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shoal._collectives import session
from shoal._collectives.ops import Sum
from shoal.torch._tensors import collectives

__all__ = ["SyncBatchNorm"]

# A sampler sets this during a micro-batch that only keeps this rank in step with the others.
_is_padding = False


class SyncBatchNorm(_BatchNorm):
    """In training, every rank must call it, and run backward through it, even on an empty batch.

    The gradients of its weight and bias are this rank's own, for the optimizer to reduce.
    A sampler's `steps` gives all ranks equally many micro-batches, and its padding does not count.
    """

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if not self.training or not session.is_initialized() or session.size() == 1:
            return super().forward(input)
        mean, variance, count = _joint_statistics(input.detach(), self.eps)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        dtype = torch.promote_types(input.dtype, torch.float32)
        arguments = (input, self.weight, self.bias, mean.to(dtype), variance.to(dtype))
        output: Tensor = _Normalize.apply(*arguments, count, self.eps)  # type: ignore[no-untyped-call]
        return output

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module) -> nn.Module:
        """Replaces each batch-norm layer by one of these, with the same parameters and buffers."""
        if isinstance(module, _BatchNorm) and not isinstance(module, cls):
            options = (module.eps, module.momentum, module.affine, module.track_running_stats)
            converted = cls(module.num_features, *options).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
            return converted
        for name, child in module._modules.items():
            module._modules[name] = None if child is None else cls.convert_sync_batchnorm(child)
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            shape = tuple(input.shape)
            raise ValueError(f"expected a batch with {self.num_features} channels, not {shape}")

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in [(self.running_mean, mean), (self.running_var, variance)]:
            assert running is not None
            running.lerp_(value.to(running.dtype), share)


def _joint_statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, biased variance and count, in float64, from one gather."""
    channels = input.shape[1]
    own = input.new_zeros(2 * channels + 1, dtype=torch.float64)
    own[channels:-1] = 1
    if input.numel() and not _is_padding:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, _other_dimensions(input), correction=0)
        own[:channels], own[channels:-1] = mean, (variance.double() + eps).rsqrt()
        own[-1] = input.numel() // channels
    gathered = collectives.allgather(own[None], "batch statistics")
    means, inverse_deviations, counts = gathered.split([channels, channels, 1], dim=1)
    count = counts.sum()
    if count.is_cpu and count < 2:  # On a GPU, looking would stall the stream.
        raise ValueError("training needs more than one value per channel, over all ranks")
    mean = (means * counts).sum(0) / count
    spreads = inverse_deviations**-2 - eps + (means - mean) ** 2
    return mean, ((spreads * counts).sum(0) / count).clamp(min=0), count


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(input, weight, mean, (variance + eps).rsqrt(), count)
        context.is_padding = _is_padding
        affine = [None if each is None else each.to(mean.dtype) for each in (weight, bias)]
        return nn.functional.batch_norm(input, mean, variance, affine[0], affine[1], False, 0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_deviation, count = context.saved_tensors
        others, shape = _other_dimensions(input), (-1, *[1] * (input.dim() - 2))
        normalized = (input - mean.view(shape)) * inverse_deviation.view(shape)
        gradient = gradient.to(mean.dtype)
        own = torch.stack([gradient.sum(others), (gradient * normalized).sum(others)])
        if context.is_padding:
            own.zero_()
        needs_input, needs_weight, needs_bias, *_ = context.needs_input_grad
        of_input = None
        if needs_input:
            sums = collectives.allreduce(own, None, "batch gradients", Sum)
            shift, slope = (each.view(shape) for each in sums / count.to(sums.dtype))
            gain = inverse_deviation if weight is None else inverse_deviation * weight
            of_input = normalized.mul_(-slope).add_(gradient).sub_(shift).mul_(gain.view(shape))
            if context.is_padding:  # It had no part in the statistics.
                of_input.zero_()
        # Copies, or the two gradients would share a storage and its version counter.
        affine = (own[1].clone() if needs_weight else None, own[0].clone() if needs_bias else None)
        return of_input, *affine, None, None, None, None


def _other_dimensions(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]
