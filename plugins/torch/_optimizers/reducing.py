"""The optimizer that reduces gradients. A *round* reduces all of them once, on every rank."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._collectives import session, uneven
from shoal.torch import _internals
from shoal.torch._optimizers import placeholders
from shoal.torch._optimizers.arguments import checked_passes, parameters_of
from shoal.torch._optimizers.attendance import ABSENT, PRESENT, UNDECIDED, Roll
from shoal.torch._optimizers.base import SYNCHRONIZE_FIRST, Wrapper
from shoal.torch._optimizers.hooks import ParameterHook, finish_all, unique_name
from shoal.torch._optimizers.reduction import GradientChanged, Reduction, sparse_weights_of
from shoal.torch._tensors import collectives

# Those whose round began during backward, and may still be open.
_reducing: "weakref.WeakSet[Reducing]" = weakref.WeakSet()


class Reducing(Wrapper):
    _strategy: Reduction
    # Of a round that has been dropped since the last step: whether it was for no other optimizer,
    # and its era.
    _was_wasted: bool = False
    _discarded_in: object = None

    def synchronize(self) -> None:
        """Finishes reducing every gradient into `.grad`.

        One that only some ranks have counts as zeros on the others. One that none has stays None.
        """
        self._hook_new_parameters()
        self._discard_if_cleared()
        absent, is_in_step, is_empty = self._finish_round()
        self._leave_out(absent)
        self._synchronized = True
        was_wasted, self._was_wasted, self._discarded_in = self._was_wasted, False, None
        if not is_in_step:
            raise AssertionError(
                "some ranks have cleared gradients after backward() and others have not, so they "
                "have reduced different passes. Skip a batch on all ranks or on none"
            )
        if was_wasted and is_empty:
            raise AssertionError(
                "zero_grad() was called after backward() but before step(), which left no gradient "
                "to step on. Call it before backward(), and to skip a batch leave out step()"
            )

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._strategy.passes_per_step = checked_passes(passes, "backward_passes_per_step")

    @_internals.runs_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        """Reduces the gradients, after the closure if there is one, and steps."""
        if closure is None:
            self._synchronize_for_step()
        elif not self._skipping:
            if self._is_in_flight():  # Some optimizers, such as SAM, read them before the closure.
                self.synchronize()
            closure = self._then_synchronize(closure)
        return self._step_locally(closure, options, *arguments)

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        """Also drops the gradients that are being reduced, as a GAN's critic has them."""
        if self._is_in_flight():
            self._was_wasted = not self._has_served_another
            self._discard_round()
        self._finish_communication()
        self._synchronized = False
        super().zero_grad(*arguments, **options)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_in_flight():
            self._leave_out(self._finish_round()[0])
        self._was_wasted, self._discarded_in = False, None
        super().load_state_dict(state_dict)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step reads this first. Its unscaling is the one write that leaves no trace."""
        if self._is_in_flight():
            raise AssertionError(
                "GradScaler.step() was called, while gradients are being reduced. "
                + SYNCHRONIZE_FIRST
            )
        return bool(vars(self).get("_step_supports_amp_scaling"))

    def _adopt(self, *arguments: Any) -> None:
        super()._adopt(*arguments)
        self._strategy.optimizer = weakref.ref(self)
        self._roll: Roll | None = None
        # The parameters in the roll's order, and their ids in the groups' order.
        self._listing: tuple[list[Tensor], list[int]] = [], []
        # The hook that started first in this round.
        self._opener: ParameterHook | None = None
        # Whether another optimizer has stepped during the round, which was then for that one.
        self._has_served_another = False

    def _begin_hooks(self) -> None:
        self._strategy.sparse_weights = sparse_weights_of(self._live_models())
        super()._begin_hooks()
        # Now, since ranks may come to their first rolls in different orders.
        if self._hooks:
            self._roll_name()

    def _drop_hooks_of_others(self) -> None:
        super()._drop_hooks_of_others()
        self._opener = None

    def _hook(self, parameter: Tensor, name: str) -> None:
        super()._hook(parameter, name)
        _internals.split_compiled_backward()

    def _expect_micro_batches(self, count: int, is_any_rank_idle: bool = False) -> None:
        self._strategy.passes_per_step = max(1, count)
        # A rank with no backward pass could not tell which rounds the others drop.
        self._strategy.is_counting = not is_any_rank_idle

    def _leave_out(self, absent: list[Tensor]) -> None:
        """Keeps the step from those that have no gradient on any rank."""
        for parameter in absent:
            parameter.grad = None

    def _open_round(self, first: ParameterHook) -> int:
        """During backward. Returns how many parameters the round has."""
        self._opener, self._has_served_another = first, False
        _reducing.add(self)
        return sum([each.requires_grad for each in self._all_parameters()])

    def _call_roll_early(self, last: ParameterHook) -> None:
        if self._is_roll_open() or not self._takes_part():
            return
        marks = [PRESENT if each.requires_grad else UNDECIDED for each in self._listed()]
        # Another optimizer may finish a shared hook, and would leave this roll behind.
        ready = [
            hook
            for parameter, hook in self._hooks.items()
            if parameter.requires_grad and not hook.is_shared and (hook.in_flight or hook is last)
        ]
        if len(ready) == marks.count(PRESENT):
            self._call_roll(marks)

    def _discard_if_cleared(self, but_for: ParameterHook | None = None) -> None:
        """The model's own `zero_grad` may have taken away all that is being reduced."""
        opener = self._opener
        if (opener and opener.in_flight and opener.has_new_gradient) and all(
            each.has_new_gradient if each is but_for else each.parameter.grad is None
            for each in self._hooks.values()
            if each.in_flight
        ):
            self._discard_round()

    def _discard_round(self) -> None:
        """It is still finished, since other ranks may have started more of it."""
        kept = {each: each.grad for each in self._hooks}
        for parameter in kept:
            parameter.grad = None
        try:
            self._start_the_rest()
            with contextlib.suppress(GradientChanged):
                finish_all(self._hooks.values())
            self._answer_roll()
        finally:
            self._strategy.forget()
            for parameter, gradient in kept.items():
                parameter.grad = gradient
        self._discarded_in = _era()

    def _finish_round(self) -> tuple[list[Tensor], bool, bool]:
        """Returns the parameters that no rank has a gradient for, whether the ranks have dropped
        the same rounds, and whether there is no gradient at all.
        """
        placeholders.withdraw(self._hooks)
        missing = self._start_the_rest()
        try:
            self._finish_communication()
        finally:
            # After an interrupt the round is still under way.
            answer = b"" if self._is_in_flight() else self._answer_roll()
        if not answer:
            return [], True, False
        listed, (*marks, some_discarded, some_did_not) = self._listed(), answer
        if len(marks) != len(listed) or (
            UNDECIDED in marks
            and any(p.requires_grad and m == UNDECIDED for p, m in zip(listed, marks, strict=True))
        ):
            # A parameter has thawed, or been added, since some rank's backward pass.
            self._call_roll([each.requires_grad and each not in missing for each in listed])
            marks = list(self._answer_roll())[:-2]
        absent = [p for p, m in zip(listed, marks, strict=True) if m == ABSENT and p in missing]
        return absent, not (some_discarded and some_did_not), PRESENT not in marks

    def _start_the_rest(self) -> set[Tensor]:
        """Returns those that this rank has no gradient for."""
        rest = [hook for hook in self._hooks.values() if not hook.in_flight]
        missing = {hook.parameter for hook in rest if hook.parameter.grad is None}
        is_needed = any(each.requires_grad for each in self._hooks) and self._takes_part()
        if is_needed and not self._is_roll_open():
            self._call_roll([p in self._hooks and p not in missing for p in self._listed()])
        for hook in rest:
            hook.start()
        return missing

    def _takes_part(self) -> bool:
        return self._strategy.process_set.included() is not False

    def _call_roll(self, marks: list[int]) -> None:
        has_discarded = self._discarded_in == _era()
        marks = [*marks, has_discarded, not has_discarded]
        self._roll = Roll(self._roll_name(), self._strategy.process_set, marks)

    def _is_roll_open(self) -> bool:
        return self._roll is not None and self._roll.is_open

    def _answer_roll(self) -> bytes:
        """Empty if none has been called."""
        return bytes(self._roll.answer()) if self._roll and self._roll.is_open else b""

    def _roll_name(self) -> str:
        first = self._listed()[0]
        hook = self._hooks.get(first)
        name = hook.name if hook else unique_name(first, self._parameter_names[first])
        return f"who has {name} and the rest"

    def _listed(self) -> list[Tensor]:
        """By name, since that is all that ranks must agree on. Frozen ones are among them."""
        parameters = self._all_parameters()
        if (ids := list(map(id, parameters))) != self._listing[1]:
            self._parameter_names = dict(parameters_of(self)) | self._parameter_names
            self._listing = sorted(parameters, key=self._parameter_names.__getitem__), ids
        return self._listing[0]

    def _then_synchronize(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            self.synchronize()
            among = self._strategy.process_set
            if isinstance(self, torch.optim.LBFGS) and self._hooks and among.included():
                # Its line search must take the same decisions on every rank.
                return collectives.allreduce(
                    torch.as_tensor(loss).detach(), op=self._strategy.op, process_set=among
                )
            return loss

        return run


def _era() -> object:
    """Ranks need not have done the same before a resize or a `join()`."""
    return session.generation(), uneven.calls


def _before_any_step(optimizer: Optimizer, arguments: object, options: object) -> None:
    if torch.compiler.is_compiling():
        return
    for each in list(_reducing):
        if each is optimizer or not (each._opener and each._opener.in_flight):
            continue
        each._has_served_another = True
        if not isinstance(optimizer, Wrapper) and any(
            p in each._hooks and each._hooks[p].in_flight for p, _ in parameters_of(optimizer)
        ):
            raise AssertionError(
                f"a plain {type(optimizer).__name__} is stepping on gradients that are being "
                "reduced. Step the distributed optimizer, or call its synchronize() first"
            )


register_optimizer_step_pre_hook(_before_any_step)
