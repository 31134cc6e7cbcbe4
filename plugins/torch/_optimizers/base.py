"""What all distributed optimizers share. Each is mixed in before the user's optimizer class."""

import contextlib
import copy
import inspect
import json
import logging
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._collectives import session, timeline, uneven
from shoal.torch import _internals
from shoal.torch._compression import Compression
from shoal.torch._optimizers import description
from shoal.torch._optimizers.arguments import parameters_of
from shoal.torch._optimizers.hooks import ParameterHook, Strategy, finish_all
from shoal.torch._optimizers.meter import FIRST_SAMPLES, Meter
from shoal.torch._optimizers.tracing import PassTracer

W = TypeVar("W", bound="Wrapper")

SYNCHRONIZE_FIRST = (
    "To clip or unscale gradients, call optimizer.synchronize() first, and then step inside "
    "`with optimizer.skip_synchronize():`"
)


class _Parts(NamedTuple):
    """Pickles hold these, so their form must stay."""

    plain: Optimizer
    names: dict[Tensor, str]
    strategy: bytes
    more: dict[str, Any]


class Wrapper(Optimizer):
    @classmethod
    def around(
        cls: type[W],
        optimizer: Optimizer,
        names: dict[Tensor, str],
        strategy: Strategy,
        models: Iterable[nn.Module] = (),
    ) -> W:
        """An optimizer of the same class that shares the given one's parameter groups and state."""
        if isinstance(optimizer, Wrapper):
            optimizer = optimizer._plain()
        wrapper: W = _blank(cls, type(optimizer))
        wrapper._take_over(optimizer, names, strategy, models)
        wrapper._wake()
        return wrapper

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy is distributed too, or ranks that trained it would drift apart in silence.

        But one rank alone may make or load it, so it lies dormant until its first step.
        """
        own = set(self._all_parameters())
        parts = _Parts(
            self._plain(),
            {each: name for each, name in self._parameter_names.items() if each in own},
            # Settings may be functions, which the plain optimizer never had to pickle.
            cloudpickle.dumps(self._strategy.blank()),
            self._to_copy(),
        )
        return _blank, type(self).__bases__, parts

    def __setstate__(self, state: "dict[str, Any] | _Parts") -> None:
        """`load_state_dict` calls this too."""
        if isinstance(state, _Parts):
            self._take_over(state.plain, state.names, pickle.loads(state.strategy), ())
            self._from_copy(state.more)
            self._is_dormant = True
        else:
            super().__setstate__(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Wrapper":
        """The user's class may have one too, which is for the plain optimizer."""
        make, bases, parts = self.__reduce_ex__(None)
        twin: Wrapper = make(*bases)
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(parts, memo))
        return twin

    @property
    def _is_as_plain(self) -> bool:
        """A copy that has not stepped yet, as from a checkpoint, may be distributed again."""
        return self._is_dormant

    def _all_parameters(self) -> list[Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def _plain(self) -> Optimizer:
        """One of the user's class, with all that it has put into this one."""
        plain: Optimizer = object.__new__(type(self._wrapped))
        vars(plain).update(
            {k: v for k, v in vars(self).items() if k not in self._added and k != "step"}
        )
        return plain

    def _to_copy(self) -> dict[str, Any]:
        """The attributes that a copy needs, beside the strategy."""
        # A scheduler that was made before the wrapping holds that very object.
        return {"_wrapped": self._wrapped} if "step" in vars(self._wrapped) else {}

    def _from_copy(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def _take_over(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._adopt(optimizer, *arguments)
        mixins = [each for each in type(self).__mro__[1:] if issubclass(each, Wrapper)]
        self._added: set[str] = {"_added"}.union(vars(self), *map(inspect.get_annotations, mixins))
        ours = self._added.union(name for each in mixins for name in vars(each) if name[0] == "_")
        theirs = set(dir(optimizer)).difference(dir(Optimizer), ["_step_supports_amp_scaling"])
        if taken := sorted(name for name in ours & theirs if not name.startswith("__")):
            raise ValueError(
                f"{type(optimizer).__name__} cannot be distributed, since both it and Shoal keep "
                f"an attribute named {taken[0]}"
            )
        # A scheduler puts its own `step`, bound to the old optimizer, into the instance.
        vars(self).update({key: value for key, value in vars(optimizer).items() if key != "step"})
        _internals.add_step_post_hook_once(self, _after_step)

    def _wake(self) -> None:
        self._is_dormant = False
        self._begin_hooks()
        self._log("as it was made")
        self._follow_timeline()
        _alive.add(self)

    def _wake_if_copied(self) -> bool:
        """Outside a job, a copy steps as the plain optimizer does."""
        if wakes := self._is_dormant and session.is_initialized():
            self._models = [weakref.ref(each) for each in self._find_models()]
            self._wake()
        return wakes

    def _find_models(self) -> list[nn.Module]:
        return description.find_models(None, self._parameter_names)

    def _adopt(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        strategy: Strategy,
        models: Iterable[nn.Module],
    ) -> None:
        self._models = [weakref.ref(each) for each in models]
        self._tracer: PassTracer | None = None
        self._wrapped = optimizer
        self._parameter_names = names
        self._strategy = strategy
        self._hooks: dict[Tensor, ParameterHook] = {}
        self._is_dormant = False
        self._synchronized = False
        self._skipping = False
        self._warned = False
        self._wants_timeline = True
        first = next((each for each, _ in parameters_of(optimizer)), None)
        self._meter = Meter(torch.device("cpu") if first is None else first.device)
        self._failure: tuple[str, int] | None = None
        self._joins_before = uneven.calls
        self._trained = [each for each, _ in parameters_of(optimizer) if each.requires_grad]

    def logging_data(self) -> dict[str, Any]:
        """What it was made with, and how its sampled iterations went. Times are in nanoseconds."""
        meter, compression = self._meter, getattr(self._strategy, "compression", None)
        error, iteration = self._failure or (None, None)
        return description.describe(
            self._live_models(), self._trained, self._gradient_buckets()
        ) | {
            "comm_hook": type(self._strategy).__name__.strip("_"),
            "compression": None
            if compression is Compression.none
            else compression and str(compression),
            "iteration": meter.iteration,
            "sampled_iterations": meter.samples,
            **meter.mean_times(),
            "unused_parameters": sorted(meter.unused),
            "can_set_static_graph": meter.is_static,
            "join_uneven_inputs": uneven.calls > self._joins_before,
            "error": error,
            "error_iteration": iteration,
        }

    def synchronize(self) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this, `step` does not communicate. Use it after `synchronize`."""
        earlier, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = earlier

    def turn_on_timeline(self) -> None:
        """Shows each parameter's passes, if the job writes a timeline. It is on at the start."""
        self._wants_timeline = True
        self._follow_timeline()

    def turn_off_timeline(self) -> None:
        self._wants_timeline = False
        self._follow_timeline()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._finish_communication()
        self._synchronized = False
        super().load_state_dict(state_dict)
        # Loading replaces both, and a scheduler may still hold the old optimizer.
        vars(self._wrapped).update(state=self.state, param_groups=self.param_groups)

    def _begin_hooks(self) -> None:
        self._hook_new_parameters()

    def _follow_timeline(self) -> None:
        if self._tracer:
            self._tracer.remove()
        is_wanted = timeline.is_on and self._wants_timeline
        self._tracer = PassTracer(self._live_models(), self._hooks) if is_wanted else None

    def _live_models(self) -> list[nn.Module]:
        return [model for each in self._models if (model := each()) is not None]

    def _gradient_buckets(self) -> list[list[Tensor]]:
        return description.fusable_runs(self._trained, session.settings().fusion_bytes)

    def _log(self, when: str) -> None:
        if session.is_initialized() and session.settings().log_level <= logging.DEBUG:
            print(
                f"shoal: the optimizer {when}: {json.dumps(self.logging_data())}", file=sys.stderr
            )

    def _expect_micro_batches(self, count: int, is_any_rank_idle: bool = False) -> None:
        """A sampler calls this at the start of each step."""

    def _note_micro_batches_left(self, count: int) -> None:
        """And this before each micro-batch, or with 0 if the step has none for this rank."""

    def _finish_communication(self) -> None:
        try:
            finish_all(self._due_hooks())
        except Exception as error:
            self._failure = f"{type(error).__name__}: {error}", self._meter.iteration
            self._log("after a failure")
            raise
        finally:
            self._strategy.forget()
        if self._meter.is_sampling:
            self._meter.note("communication end")

    def _due_hooks(self) -> list[ParameterHook]:
        return [hook for hook in self._hooks.values() if hook.in_flight or hook.passes]

    def _synchronize_for_step(self) -> None:
        if self._skipping:
            return
        if self._synchronized and not self._warned:
            self._warned = True
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so it synchronizes twice",
                stacklevel=3,
            )
        self.synchronize()

    def _step_locally(
        self, closure: Callable[[], Any] | None, options: dict[str, Any], *arguments: Any
    ) -> Any:
        # A scheduler that was made before the wrapping still holds the old optimizer.
        _internals.note_step(self._wrapped)
        base_step = cast(Callable[..., Any], super().step)
        given = (closure, *arguments) if closure or arguments else ()
        loss = base_step(*given, **options)
        self._synchronized = False
        return loss

    def _is_in_flight(self) -> bool:
        return any(map(attrgetter("in_flight"), self._hooks.values()))

    def _hook_new_parameters(self) -> None:
        """Parameters may be unfrozen or added at any time."""
        self._wake_if_copied()
        if self._is_dormant or not has_peers():
            return
        new = [p for p in self._all_parameters() if p.requires_grad and p not in self._hooks]
        default_names = dict(parameters_of(self)) if new else {}
        for each in dict.fromkeys(new):
            self._hook(each, self._parameter_names.setdefault(each, default_names[each]))

    def _drop_hooks_of_others(self) -> None:
        """After a rollback has taken parameters out of its groups."""
        kept = set(self._all_parameters())
        self._hooks = {each: hook for each, hook in self._hooks.items() if each in kept}

    def _hook(self, parameter: Tensor, name: str) -> None:
        self._hooks[parameter] = ParameterHook.of(parameter, name, self._strategy)


def _blank(mixin: type[W], kind: type[Optimizer]) -> W:
    return cast(
        W, object.__new__(type(kind.__name__, (mixin, kind), {"__module__": kind.__module__}))
    )


def _after_step(optimizer: Optimizer, arguments: object, options: object) -> None:
    """The hook's table is shared with the optimizer that was wrapped."""
    if isinstance(optimizer, Wrapper) and not optimizer._is_dormant:
        meter, hooks = optimizer._meter, optimizer._hooks
        meter.next_iteration(
            optimizer._live_models, lambda: (h.name for p, h in hooks.items() if p.requires_grad)
        )
        optimizer._strategy.meter = meter if meter.is_sampling else None
        if meter.iteration == FIRST_SAMPLES + 2:
            optimizer._log(f"after {FIRST_SAMPLES} samples")


def _follow_timeline() -> None:
    for wrapper in list(_alive):
        wrapper._follow_timeline()


_alive: "weakref.WeakSet[Wrapper]" = weakref.WeakSet()
timeline.after_switching.append(_follow_timeline)


def has_peers() -> bool:
    return session.size() > 1 or session.is_elastic()
