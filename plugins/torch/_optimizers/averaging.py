"""The optimizers that average parameters with their neighbours, before or after their own step."""

import enum
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._collectives import session
from shoal._collectives.ops import Average, Reducing
from shoal._collectives.team import team_of
from shoal._decentralized.mixing import plan_mixing
from shoal.torch import _internals
from shoal.torch._optimizers import placeholders
from shoal.torch._optimizers.arguments import Models
from shoal.torch._optimizers.gossip import Gossip, Gossiping, Setting
from shoal.torch._optimizers.hooks import Finish
from shoal.torch._optimizers.schedule import Turn
from shoal.torch._tensors import collectives

# Starts averaging a tensor under a name, in place or not, and returns the handle.
_Average = Callable[[Tensor, str, bool], int]
StepFunction = Callable[[Any, Tensor, Tensor, dict[str, Any]], object]


class CommunicationType(enum.Enum):
    neighbor_allreduce = "neighbor.allreduce"
    hierarchical_neighbor_allreduce = "hierarchical.neighbor.allreduce"
    allreduce = "allreduce"
    empty = "empty"


class _Averaging(Gossip[_Average | None]):
    self_weight = src_weights = dst_weights = src_machine_weights = dst_machine_weights = None
    enable_topo_check = False

    def __init__(self, kind: CommunicationType, passes_per_step: int) -> None:
        super().__init__(passes_per_step)
        self.communication_type = kind

    @property
    def communication_type(self) -> CommunicationType:
        return self._kind

    @communication_type.setter
    def communication_type(self, kind: CommunicationType) -> None:
        if not isinstance(kind, CommunicationType):
            raise AssertionError(f"communication_type must be a CommunicationType, not {kind!r}")
        self._kind = kind

    def plan_round(self, turn: Turn | None) -> _Average | None:
        if self._kind is CommunicationType.empty:
            return None
        if self._kind is CommunicationType.allreduce:
            return _allreduce
        by_machine = self._kind is CommunicationType.hierarchical_neighbor_allreduce
        weights: tuple[Any, Any, Any]
        if turn:
            destinations, sources = turn
            share = 1 / (len(sources) + 1)
            weights = (share, dict.fromkeys(sources, share), destinations)
        elif by_machine:
            weights = (self.self_weight, self.src_machine_weights, self.dst_machine_weights)
        else:
            weights = (self.self_weight, self.src_weights, self.dst_weights)
        own, src, dst = weights
        mixing = plan_mixing(own, src, dst, self.enable_topo_check, by_machine)
        return lambda tensor, name, in_place: int(mixing.start(tensor, name, False, in_place))


def _allreduce(tensor: Tensor, name: str, in_place: bool) -> int:
    if tensor.is_cuda and session.is_elastic():
        # Through host memory. After an abort, NCCL would leave garbage in weights that stay.
        team, how = team_of(range(session.size())), Reducing(Average)
        return int(team.allreduce(tensor, how, f"{name} (parameter)", in_place, False))
    start = collectives.allreduce_async_ if in_place else collectives.allreduce_async
    return start(tensor, None, f"{name} (parameter)")


class _CombineFirst(_Averaging):
    """Backward still reads the parameters, so their averages wait elsewhere until the step."""

    def __init__(self, kind: CommunicationType, passes_per_step: int) -> None:
        super().__init__(kind, passes_per_step)
        # Kept until their successors exist, so that malloc does not give the memory back.
        self._previous: dict[str, Tensor] = {}

    def blank(self) -> Self:
        twin = super().blank()
        twin._previous = {}
        return twin

    def start(self, parameter: Tensor, name: str) -> Finish:
        if (average := self.plan()) is None:
            return lambda: None
        handle = average(parameter.data, name, False)

        def finish() -> None:
            parameter.data.copy_(result := session.queue.wait(handle))
            if result.is_cpu:
                self._previous[name] = result

        return finish


class _AdaptFirst(_Averaging):
    """Steps each parameter as soon as it has its gradient, and then averages it in place."""

    follows_forward = False
    optimizer: "weakref.ref[AdaptThenCombine]"
    # Set while an optimizer that steps only as a whole starts its exchange.
    has_stepped = False
    step_function: StepFunction | None = None

    def blank(self) -> Self:
        twin = super().blank()
        del twin.optimizer
        return twin

    def start(self, parameter: Tensor, name: str) -> Finish:
        optimizer = self.optimizer()
        is_ready = self.has_stepped or (optimizer and optimizer._step_one(parameter))
        if not is_ready or (average := self.plan()) is None:
            return lambda: None
        handle = average(parameter.data, name, True)
        return lambda: session.queue.wait(handle)


class Averaging(Gossiping):
    self_weight = Setting("self_weight")
    src_weights = neighbor_weights = Setting("src_weights")
    dst_weights = send_neighbors = Setting("dst_weights")
    src_machine_weights = neighbor_machine_weights = Setting("src_machine_weights")
    dst_machine_weights = send_neighbor_machines = Setting("dst_machine_weights")
    enable_topo_check = Setting("enable_topo_check")
    communication_type = Setting("communication_type")


class AdaptThenCombine(Averaging):
    _strategy: _AdaptFirst

    def register_step_function(self, step_func: StepFunction) -> None:
        """`step_func(optimizer, parameter, gradient, group)` steps one parameter, during backward.

        torch's own optimizers need none. Without one, any other steps as a whole in `step()`, and
        then its exchange cannot overlap backward.
        """
        self._strategy.step_function = step_func

    @_internals.runs_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        """Finishes the exchange. Before the last pass of a round, this is a local step."""
        if closure is not None and self._can_step_one():
            with torch.enable_grad():
                loss = closure()
            self.step(**options)
            return loss
        self._count_unseen_pass()
        if not self._can_step_one():
            loss = self._step_whole(closure, options, *arguments)
        elif self._is_in_flight() or self._synchronized:
            loss = _internals.with_step_hooks(AdaptThenCombine._finish_step)(self)
        else:
            loss = self._step_locally(None, options)
        self._hook_new_parameters()
        return loss

    def synchronize(self) -> None:
        """Finishes the exchange, if one has started."""
        if self._can_step_one() and self._is_in_flight():
            self._finish_step()
            self._synchronized = True

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        if self._is_in_flight() and self._can_step_one():
            raise AssertionError(
                "zero_grad() was called after backward() but before step(), and adapt-then-combine "
                "has stepped during backward. If that pass was for another model, as in a GAN, "
                "freeze this one for it, or use DistributedAdaptWithCombineOptimizer"
            )
        super().zero_grad(*arguments, **options)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step reads this first."""
        if self._is_in_flight() and self._can_step_one():
            raise AssertionError(
                "adapt-then-combine has stepped during backward, before GradScaler could unscale; "
                "use bfloat16, or DistributedAdaptWithCombineOptimizer"
            )
        return bool(vars(self).get("_step_supports_amp_scaling"))

    def _adopt(self, *arguments: Any) -> None:
        super()._adopt(*arguments)
        self._strategy.optimizer = weakref.ref(self)
        self._group_numbers: dict[Tensor, int] = {}

    def _can_step_one(self) -> bool:
        """Others may keep counters or norms for a whole group."""
        kind = type(self._wrapped)
        is_by_parameter = (
            kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS
        )
        return is_by_parameter or self._strategy.step_function is not None

    def _step_one(self, parameter: Tensor) -> bool:
        if not self._can_step_one():
            return False
        group = self._group_of(parameter)
        placeholders.withdraw([parameter])
        if parameter.grad is None:
            pass
        elif self._strategy.step_function:
            with torch.no_grad():
                self._strategy.step_function(self, parameter, parameter.grad, group)
        else:
            groups, self.param_groups = self.param_groups, [group | {"params": [parameter]}]
            try:
                # The hooks run once, in `step`.
                _internals.without_step_hooks(type(self._wrapped).step)(self)
            finally:
                self.param_groups = groups
        return True

    def _group_of(self, parameter: Tensor) -> dict[str, Any]:
        numbers = self._group_numbers
        if parameter not in numbers:
            numbers |= {p: n for n, group in enumerate(self.param_groups) for p in group["params"]}
        return self.param_groups[numbers[parameter]]

    def _finish_step(self) -> None:
        _internals.note_step(self._wrapped)
        self._synchronized = False
        late = [p for p, hook in self._hooks.items() if p.requires_grad and not hook.in_flight]
        is_partial = bool(late) and self._is_in_flight()
        for parameter in late if is_partial else ():
            self._hooks[parameter].start()  # The other ranks may have started it.
        self._finish_communication()
        if is_partial:
            raise ValueError(
                f"{self._parameter_names[late[0]]} had no gradient in this round, though other "
                "parameters did; freeze it, or use DistributedAdaptWithCombineOptimizer"
            )

    def _step_whole(
        self, closure: Callable[[], Any] | None, options: dict[str, Any], *arguments: Any
    ) -> Any:
        loss = self._step_counting_once(closure, options, lambda: None, *arguments)
        if self._is_in_flight():
            self._finish_communication()  # So far the hooks have only counted.
            self._strategy.has_stepped = True
            try:
                for hook in self._hooks.values():
                    hook.start()
            finally:
                self._strategy.has_stepped = False
            self._finish_communication()
        return loss


def DistributedAdaptWithCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = CommunicationType.neighbor_allreduce,
    num_steps_per_communication: int = 1,
) -> Averaging:
    """Averages the parameters while backward runs, and steps from that average."""
    strategy = _CombineFirst(communication_type, num_steps_per_communication)
    return Averaging.over(optimizer, model, strategy)


def DistributedAdaptThenCombineOptimizer(
    optimizer: Optimizer,
    model: Models,
    communication_type: CommunicationType = CommunicationType.neighbor_allreduce,
    num_steps_per_communication: int = 1,
) -> AdaptThenCombine:
    """Steps each parameter during backward, and averages the results."""
    strategy = _AdaptFirst(communication_type, num_steps_per_communication)
    return AdaptThenCombine.over(optimizer, model, strategy)
