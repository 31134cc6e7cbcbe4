"""What the optimizers share whose ranks each keep a model of their own."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._collectives import collectives
from shoal.torch import _internals
from shoal.torch._optimizers.arguments import Models, checked_passes, read_models
from shoal.torch._optimizers.base import Wrapper
from shoal.torch._optimizers.description import all_modules
from shoal.torch._optimizers.hooks import ExtraPassWarning, ParameterHook, Strategy, is_followed
from shoal.torch._optimizers.schedule import Schedule, Turn

P = TypeVar("P")


class Gossip(ExtraPassWarning, Strategy, Generic[P]):
    """A round is one exchange of all parameters. The first of them to start fixes its plan."""

    follows_forward = True
    force_barrier = False
    # Whether a rank cannot get more than a few rounds ahead of the others.
    waits_for_peers = True

    def __init__(self, passes_per_step: int) -> None:
        super().__init__(checked_passes(passes_per_step, "num_steps_per_communication"))
        self.schedule: Schedule | None = None
        self._plan: tuple[P] | None = None

    def plan_round(self, turn: Turn | None) -> P:
        """From the schedule's turn, or else from the optimizer's attributes."""
        raise NotImplementedError

    def plan(self) -> P:
        if self._plan is None:
            self._plan = (self.plan_round(self.schedule.next_round() if self.schedule else None),)
        return self._plan[0]

    def forget(self) -> None:
        self._plan = None

    def blank(self) -> Self:
        twin = super().blank()
        twin.forget()
        return twin


class Setting:
    """An attribute of an optimizer that its strategy keeps, and reads when a round starts."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: "Gossiping | None", owner: object = None) -> Any:
        return self if optimizer is None else getattr(optimizer._strategy, self._name)

    def __set__(self, optimizer: "Gossiping", value: Any) -> None:
        setattr(optimizer._strategy, self._name, value)


class Gossiping(Wrapper):
    _strategy: Gossip[Any]

    @classmethod
    def over(cls, optimizer: Optimizer, model: Models, strategy: Gossip[Any]) -> Self:
        models, names = read_models(optimizer, model)
        return cls.around(optimizer, names, strategy, models)

    def _adopt(self, *arguments: Any) -> None:
        super()._adopt(*arguments)
        self._owners: dict[Tensor, weakref.ref[nn.Module]] = {}
        # For a copy that came without its model.
        self._counts_steps = False

    @property
    def schedule(self) -> Any:
        """Says whom each round exchanges with. While it is set, the weights are uniform."""
        return self._strategy.schedule and self._strategy.schedule.given

    @schedule.setter
    def schedule(self, given: Any) -> None:
        self._strategy.schedule = None if given is None else Schedule(given)

    def synchronize(self) -> None:
        """Finishes the exchange, if one has started, and puts its result into the parameters."""
        if self._is_dormant:
            self._count_unseen_pass()
        self._finish_communication()
        self._hook_new_parameters()
        self._synchronized = True

    @_internals.runs_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        """Finishes the exchange, if one has started, and then steps."""
        self._count_unseen_pass()
        if self._strategy.force_barrier and self._hooks:
            collectives.barrier()
        if closure is None:
            self._synchronize_for_step()
        return self._step_counting_once(closure, options, self._synchronize_for_step, *arguments)

    def _step_counting_once(
        self,
        closure: Callable[[], Any] | None,
        options: dict[str, Any],
        then: Callable[[], None],
        *arguments: Any,
    ) -> Any:
        """An optimizer may call its closure any number of times, and on each rank another."""
        strategy, was_counting, is_first = self._strategy, self._strategy.is_counting, True

        def run() -> Any:
            nonlocal is_first
            assert closure
            loss = closure()
            if is_first:
                is_first = strategy.is_counting = False
                then()
            return loss

        try:
            return self._step_locally(closure and run, options, *arguments)
        finally:
            strategy.is_counting = was_counting

    def _find_models(self) -> list[nn.Module]:
        own = self._parameter_names.keys()
        models = [m for m in all_modules() if is_followed(m) and not own.isdisjoint(m.parameters())]
        self._counts_steps = not own <= {each for model in models for each in model.parameters()}
        return models

    def _count_unseen_pass(self) -> None:
        """A copy had no hooks during the pass before its first step."""
        is_blind = self._counts_steps and self._strategy.follows_forward
        if self._wake_if_copied() or (is_blind and not (self._skipping or self._synchronized)):
            for hook in self._hooks.values():
                hook.count_pass()

    def _hook(self, parameter: Tensor, name: str) -> None:
        if self._counts_steps:
            super()._hook(parameter, name)
            return
        owners = self._owners
        if parameter not in owners:
            for reference in reversed(self._models):
                model = reference()
                owners |= dict.fromkeys(model.parameters() if model else (), reference)
        model = owners[parameter]() if parameter in owners else None
        if model is None:
            shape = tuple(parameter.shape)
            raise ValueError(f"the model lacks an optimized parameter of shape {shape}")
        super()._hook(parameter, name)
        self._hooks[parameter].follow(model)

    def _due_hooks(self) -> list[ParameterHook]:
        """The count of passes goes on through local steps."""
        return [hook for hook in self._hooks.values() if hook.in_flight]

    def _note_micro_batches_left(self, count: int) -> None:
        self._strategy.is_counting = count <= 1
        for hook in self._hooks.values() if count == 0 else ():
            hook.count_pass()
