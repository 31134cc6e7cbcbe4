"""Takes optimizers and models through a sampler's steps, one micro-batch at a time."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from shoal._collectives.ops import Sum
from shoal._collectives.process_sets import global_process_set
from shoal._data.dealer import Dealer, Place
from shoal._data.stepping import Stepper
from shoal.runtime.devices import streams
from shoal.torch import sync_batch_norm
from shoal.torch._diloco.optimizer import DiLoCo
from shoal.torch._optimizers.base import Wrapper
from shoal.torch._optimizers.reducing import Reducing

# With no max_micro_batch, a share is one pass, whose memory may grow by this factor.
_MOST_GROWTH = 2
# Plain batch norm needs enough samples for its statistics: this part of an equal share.
_LEAST_FOR_BATCH_NORM = 0.25


class TorchStepper(Stepper):
    def _set_rules(self, reducers: Sequence[Optimizer | Module], balance: bool) -> None:
        dealer = self._dealer
        models = [each for each in reducers if isinstance(each, Module)]
        others = [each for each in reducers if not isinstance(each, Module)]
        self._wrappers, sums = _distributed(others) if others or not models else ([], False)
        self._ddp = [each for each in models if hasattr(each, "require_backward_grad_sync")]
        self._scale = 1 if sums else dealer.size

        trained = [*models, *(model for each in self._wrappers for model in each._live_models())]
        norms = [m for model in trained for m in model.modules() if isinstance(m, _BatchNorm)]
        has_synced = any(isinstance(each, sync_batch_norm.SyncBatchNorm) for each in norms)
        parameters: list[Tensor] = [p for model in models for p in model.parameters()]
        parameters += [p for each in self._wrappers for p in each._all_parameters()]
        gpu = next((each.device for each in parameters if each.is_cuda), None)
        dealer.clock.wait_for_gpu = (lambda: streams.mark(gpu).synchronize()) if gpu else None
        of_ddp = [p for model in self._ddp for p in model.parameters() if p.requires_grad]
        outermost = [*of_ddp[:1], *of_ddp[-1:]]
        dealer.clock.add_hooks = [each.register_post_accumulate_grad_hook for each in outermost]
        is_free = balance and all(map(_ignores_shares, self._wrappers))
        self._dilocos = [each for each in self._wrappers if isinstance(each, DiLoCo)]
        if self._dilocos and (models or len(self._dilocos) < len(self._wrappers)):
            raise ValueError("steps cannot weight one loss for DiLoCoOptimizer and for others")
        slack = max((each._replica.settings.sync_every // 2 for each in self._dilocos), default=0)
        limits = _limits(dealer, norms) if is_free else None
        dealer.set_rules(bool(models) or has_synced, limits, slack)

    def _announce_step(self, place: Place, count: int, pieces: Sequence[range]) -> int:
        dealer = self._dealer
        for each in self._wrappers:
            each._expect_micro_batches(len(pieces), count < dealer.size)
        if self._dilocos:  # Each replica takes the mean over its own samples.
            bounds, members = dealer.bounds(place, count), self._dilocos[0]._members()
            count, self._scale = sum(bounds[r + 1] - bounds[r] for r in members), len(members)
            for each in self._dilocos:
                each.count_samples(sum(map(len, pieces)))
        return count

    def _note_padding(self, is_padding: bool) -> None:
        sync_batch_norm._is_padding = is_padding

    def _announce_pass(self, left: int) -> None:
        for each in self._wrappers:
            each._note_micro_batches_left(left)
        for model in self._ddp:
            vars(model)["require_backward_grad_sync"] = left == 1


def _distributed(optimizers: Sequence[Optimizer]) -> tuple[list[Wrapper], bool]:
    """And whether they sum their gradients, not average them."""
    wrappers = [each for each in optimizers if isinstance(each, Wrapper)]
    if len(wrappers) < len(optimizers):
        raise ValueError(
            "the optimizer must be one that DistributedOptimizer or its kin returned; "
            "with DistributedDataParallel or FSDP, give the model instead"
        )
    sums = {getattr(each._strategy, "op", None) == Sum for each in wrappers}
    if len(sums) != 1:
        raise ValueError("steps needs the distributed optimizers, all with the same op")
    return wrappers, sums.pop()


def _ignores_shares(optimizer: Wrapper) -> bool:
    """Whether it adds up all ranks' gradients. Others' results depend on who had which sample."""
    if isinstance(optimizer, DiLoCo):  # It weights its replicas by their samples.
        return True
    return isinstance(optimizer, Reducing) and optimizer._strategy.process_set is global_process_set


def _limits(dealer: Dealer, norms: Sequence[_BatchNorm]) -> tuple[int, int] | None:
    """The smallest and the largest share, if they leave room for a choice."""
    low, high = dealer.batch_size // dealer.size, math.ceil(dealer.batch_size / dealer.size)
    synced = [isinstance(each, sync_batch_norm.SyncBatchNorm) for each in norms]
    least = 1 if all(synced) else max(2, math.ceil(low * _LEAST_FOR_BATCH_NORM))
    most = dealer.batch_size
    if dealer.cap >= dealer.batch_size:
        # A GPU's memory is usually full, and only max_micro_batch can say that it is not.
        most = high if dealer.clock.wait_for_gpu else _MOST_GROWTH * high
    if any(synced):  # A further pass would change which samples are normalized together.
        most = min(most, dealer.cap)
    return (least, most) if dealer.size > 1 and least < low and most > high else None
