"""`DiLoCoOptimizer`."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._collectives import handles, naming, session, uneven
from shoal._collectives.codecs import Codec
from shoal.torch import _internals
from shoal.torch._compression import Compression, Compressor, Quantizer
from shoal.torch._diloco import handover
from shoal.torch._diloco.plan import Status
from shoal.torch._diloco.replica import Replica
from shoal.torch._diloco.settings import Settings
from shoal.torch._optimizers.arguments import Models, checked_passes, members_of, read_models
from shoal.torch._optimizers.hooks import ParameterHook
from shoal.torch._optimizers.reducing import Reducing
from shoal.torch._optimizers.reduction import Reduction
from shoal.torch._tensors import collectives

_FRAGMENTS = 5
_KEY = "diloco"


def DiLoCoOptimizer(
    optimizer: Optimizer,
    model: Models,
    sync_every: int = 50,
    *,
    replica: str | int | None = None,
    fragments: int | None = None,
    delay: int | None = None,
    outer_lr: float = 0.7,
    outer_momentum: float = 0.6,
    compression: Compressor = Compression.int4,
    backward_passes_per_step: int = 1,
) -> "DiLoCo":
    """Returns an optimizer of the same class, whose replicas meet only every `sync_every` steps.

    The ranks that give the same `replica`, by default those of a node, average their gradients at
    every step. The model's `fragments` take turns to travel behind training. Each is applied when
    it has arrived, or exactly `delay` steps after it left. All ranks must call this together.
    """
    models, names = read_models(optimizer, model)
    trained = [each for each in members_of(optimizer) if each.requires_grad]
    _check_model(models, trained)
    if not (replica is None or isinstance(replica, str | int)):
        raise ValueError(f"replica must be a name or a number, not {replica!r}")
    if not (compression is Compression.none or isinstance(compression, Quantizer)):
        raise ValueError("compression must be Compression.int4, int8 or none")
    if fragments is None:
        fragments = min(_FRAGMENTS, len(trained), checked_passes(sync_every, "sync_every"))
    codec = compression.codec if isinstance(compression, Quantizer) else Codec(32)
    settings = Settings(sync_every, fragments, delay, outer_lr, outer_momentum, codec)
    if fragments > len(trained):
        raise ValueError(f"{len(trained)} trained parameters cannot make {fragments} fragments")
    strategy = _WithinReplica(checked_passes(backward_passes_per_step, "backward_passes_per_step"))
    wrapper = DiLoCo.around(optimizer, names, strategy, models)
    wrapper._set_up(trained, models, settings, replica)
    return wrapper


def _check_model(models: list[nn.Module], trained: list[Tensor]) -> None:
    if not trained:
        raise ValueError("the optimizer has no parameter that requires a gradient")
    for module in (each for model in models for each in model.modules()):
        if (kind := type(module).__name__) in ("DistributedDataParallel", "SyncBatchNorm"):
            raise ValueError(f"{kind} would make all replicas meet at every step; leave it out")
    for each in trained:
        is_plain = not (_internals.is_wrapper_subclass(each) or nn.parameter.is_lazy(each))
        if not (is_plain and each.is_floating_point()):
            raise ValueError(
                f"DiLoCo needs whole, real parameters, not a {type(each).__name__} of {each.dtype}"
            )


class _WithinReplica(Reduction):
    def before_backward(self, hook: ParameterHook) -> None:
        if optimizer := self.optimizer():
            cast(DiLoCo, optimizer)._find_members()
        super().before_backward(hook)


class DiLoCo(Reducing):
    _replica: Replica
    # What the script has counted for this step. None if it has never done so.
    _samples: float | None = None
    # The backward pass whose gradients were last synchronized, until a step has used them.
    _unused_pass: int | None = None
    _is_stepping: bool = False
    _has_shared_weights: bool = False
    _regrouped_in: object = None

    def count_samples(self, count: float) -> None:
        """Adds to this rank's samples in this step, by which its replica is weighted.

        `GlobalBatchSampler` calls it. If nothing does, each of a rank's steps counts as one.
        """
        if not 0 <= count < math.inf:
            raise ValueError(f"a count of samples must be zero or more, not {count}")
        self._samples = (self._samples or 0) + float(count)

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Inside this, the model has the weights that all replicas share. One rank may use it."""
        replica = self._replica
        replica.wait_for_shared_weights()
        kept = [(each, each.detach().to("cpu", copy=True)) for each in replica.parameters]
        earlier, self._has_shared_weights = self._has_shared_weights, True
        try:
            for fragment in replica.fragments:
                if len(fragment.shared):
                    fragment.set_local(fragment.shared)
            yield
        finally:
            self._has_shared_weights = earlier
            for parameter, value in kept:
                parameter.detach().copy_(value)

    def merge_replicas(self) -> None:
        """Gives every rank the mean of the replicas' weights and buffers. All call it together."""
        self._before_change()
        self._count_skipped_step()
        self._replica.wait_for_state(self)
        self._replica.merge()
        tensors = handover.tensors_of(self._replica.models).items()
        buffers = {
            f"DiLoCo's buffer {name}": each
            for name, each in tensors
            if each.is_floating_point() and not isinstance(each, nn.Parameter)
        }
        handles.run_all(buffers, lambda each, name: collectives.allreduce_async_(each, None, name))

    def synchronize(self) -> None:
        """Finishes averaging the gradients within the replica."""
        self._wake_if_copied()
        if not (self._is_dormant or self._is_stepping):
            self._before_change()
            if self._unused_pass != self._strategy.backward_id:
                self._count_skipped_step()
            self._unused_pass = self._strategy.backward_id
        super().synchronize()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {_KEY: self._replica.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: each for key, each in state_dict.items() if key != _KEY})
        self._replica.load_state_dict(state_dict.get(_KEY))

    def _set_up(
        self, trained: list[Tensor], models: list[nn.Module], settings: Settings, label: Hashable
    ) -> None:
        name = "DiLoCo" if (uses := naming.count_use("DiLoCo")) == 1 else f"DiLoCo {uses}"
        self._replica = Replica(trained, models, settings, label, name)
        if session.has_joined():
            self._find_members()

    def _wake(self) -> None:
        super()._wake()
        uneven.obstacles[self] = "DiLoCoOptimizer's ranks must take equally many steps"

    def _to_copy(self) -> dict[str, Any]:
        return super()._to_copy() | {"_replica": self._replica, "_samples": self._samples}

    def _members(self) -> list[int]:
        self._find_members()
        return self._replica.members.ranks

    def _find_members(self) -> None:
        if not self._replica.has_met:
            self._replica.meet()
            self._strategy.process_set = self._replica.members

    def _regroup(self) -> None:
        self._regrouped_in = None
        self._replica.regroup(self)
        self._strategy.process_set, self._regrouped_in = self._replica.members, session.queue
        self._unused_pass, self._samples = None, self._samples and 0

    def _before_change(self) -> None:
        if self._has_shared_weights:
            raise RuntimeError("the model cannot be trained inside shared_weights()")
        if self._replica.status is Status.FRESH or self._regrouped_in is not session.queue:
            counted = self._samples
            self._regroup()
            self._samples = counted

    def _step_locally(
        self, closure: Callable[[], Any] | None, options: dict[str, Any], *arguments: Any
    ) -> Any:
        if self._is_dormant:
            return super()._step_locally(closure, options, *arguments)
        self._before_change()
        trained = [each for each in self._all_parameters() if each.requires_grad]
        if not set(self._replica.parameters).issuperset(trained):
            raise ValueError(
                "a parameter has been added or unfrozen; call merge_replicas(), and make a new "
                "DiLoCoOptimizer"
            )
        self._is_stepping = True
        try:
            loss = super()._step_locally(closure, options, *arguments)
        finally:
            self._is_stepping = False
        self._end_step()
        return loss

    def _count_skipped_step(self) -> None:
        """A grad scaler skips steps on one replica alone, yet all must keep to one schedule."""
        if self._unused_pass is not None:
            self._end_step()

    def _end_step(self) -> None:
        samples = 1.0 if self._samples is None else self._samples
        self._unused_pass, self._samples = None, self._samples and 0
        self._replica.end_step(samples, self)


class InElasticState:
    """What `_elastic` asks of it."""

    def __init__(self, optimizer: DiLoCo) -> None:
        self._replica = optimizer._replica
        self.regroup, self.merge = optimizer._regroup, self._replica.merge
        self.wait_for_state = functools.partial(self._replica.wait_for_state, optimizer)

    @property
    def is_waiting(self) -> bool:
        return self._replica.status is Status.WAITING

    def does_any_member(self, flag: bool) -> bool:
        return bool(self._replica.count_members(flag)[0])

    def stop_waiting_when(self, method: Callable[[], bool]) -> None:
        self._replica.sees_regroup = weakref.WeakMethod(method)
