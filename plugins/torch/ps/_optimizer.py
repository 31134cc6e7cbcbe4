"""An optimizer whose parameters lie on the servers."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._collectives import naming, session
from shoal._collectives.objects import allgather_object
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._collectives.team import Team
from shoal._tables import keeping
from shoal.runtime.base.errors import MismatchError
from shoal.runtime.protocol.tables import Rule
from shoal.torch import _internals
from shoal.torch._optimizers import base
from shoal.torch._optimizers.arguments import checked_passes, parameters_of, read_models
from shoal.torch._optimizers.hooks import Finish, Strategy
from shoal.torch.ps._dense import Blocks
from shoal.torch.ps._embedding import Embedding, embeddings_in
from shoal.torch.ps._feeds import DenseGradients, Feed, SparseGradients, changes_of
from shoal.torch.ps._modes import Async, Geo, HalfAsync, Mode, Sync
from shoal.torch.ps._replica import Replica
from shoal.torch.ps._rules import rule_for

# Each mode's class, and the settings that it takes with their defaults.
_MODES: dict[str, tuple[type[Mode], dict[str, int]]] = {
    "sync": (Sync, {}),
    "async": (Async, {"max_merge": 4, "send_queue_size": 8}),
    "half_async": (HalfAsync, {"max_merge": 4}),
    "geo": (Geo, {"k_steps": 100}),
}


class _NoHooks(Strategy):
    def start(self, parameter: Tensor, name: str) -> Finish:
        return lambda: None

    def on_extra_pass(self, name: str) -> None:
        pass


class Serving(base.Wrapper):
    """Its own `state` is used only in the geo mode, and is each worker's own."""

    _mode: Mode
    _process_set: ProcessSet
    _name: str
    _lr_schedule: Callable[[int], float] | None
    # All workers' steps, each divided by the number of workers. It is one of the servers' values.
    _clock: Tensor
    _local_steps: int = 0
    _embeddings: list[Embedding]
    # By group, the steps in which each dense parameter had no gradient.
    _missed: dict[int, list[int]]

    @property
    def global_step(self) -> int:
        """The workers' mean number of steps, as far as this one has heard."""
        return math.floor(float(self._clock) + 1e-6)

    @_internals.runs_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._wake_if_copied()
        with torch.enable_grad():
            loss = closure() if closure else None
        _internals.with_step_hooks(Serving._step)(self)
        return loss

    def synchronize(self) -> None:
        """Finishes this worker's pushes, waits for the others', and pulls. All workers call it."""
        self._wake_if_copied()
        self._flush()
        self._team().barrier()
        self._refresh()
        self._team().barrier()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for embedding in self._embeddings:
            embedding._forget()

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise ValueError("add groups to the optimizer before it is distributed")

    def state_dict(self) -> dict[str, Any]:
        """The groups' options and the counts of steps. The rest is on the servers."""
        groups = super().state_dict()["param_groups"]
        missed = {number: list(each) for number, each in self._missed.items() if any(each)}
        saved = {"state": {}, "param_groups": groups, "global_step": self._clock.item()}
        return saved | {"missed_steps": missed} if missed else saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update({key: value for key, value in saved.items() if key != "params"})
        self._clock.fill_(state_dict.get("global_step", 0))
        for number, missed in self._missed.items():
            missed[:] = state_dict.get("missed_steps", {}).get(number, [0] * len(missed))

    @property
    def _step_supports_amp_scaling(self) -> NoReturn:
        """GradScaler.step reads this first."""
        raise AssertionError("a grad scaler cannot unscale the gradients of tables; use bfloat16")

    @property
    def _may_lag(self) -> bool:
        return self._mode.may_lag

    def _to_copy(self) -> dict[str, Any]:
        own = {"_clock": self._clock, "_missed": self._missed, "_embeddings": []}
        return super()._to_copy() | own

    def _wake_if_copied(self) -> bool:
        if self._is_dormant:
            raise RuntimeError(
                "a copy of this optimizer cannot step, since its state stays on the servers; give "
                "it to ps.DistributedOptimizer to start with a new state"
            )
        return False

    def _step(self) -> None:
        _internals.note_step(self._wrapped)
        if self._lr_schedule:
            factor = self._lr_schedule(self.global_step)
            for group in self.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self._clock += 1
        self._local_steps += 1
        if isinstance(self._mode, Geo) and not isinstance(self, torch.optim.SparseAdam):
            _internals.without_step_hooks(type(self._wrapped).step)(self)
        self._mode.step()

    def _rule(self, number: int, is_sparse: bool) -> Rule:
        """Adam corrects its bias by the number of updates, which only two modes know exactly."""
        count = self._local_steps if isinstance(self._mode, Geo) else float(self._clock)
        if not isinstance(self._mode, Geo | Sync):
            merged = self._mode.max_merge if isinstance(self._mode, HalfAsync) else 1
            count = (count / merged - 1) * len(self._team().ranks) + 1
        return rule_for(self, self.param_groups[number], max(1, round(count)), is_sparse)

    def _team(self) -> Team:
        return Team(members_of(self._process_set), self._name)

    def _make_feeds(self, model: nn.Module, is_geo: bool, summed: set[str]) -> list[Feed]:
        feeds: list[Feed] = []
        self._embeddings, self._missed = [], {}
        for number, group in enumerate(self.param_groups):
            rule = functools.partial(type(self)._rule, weakref.proxy(self), number)
            for sharing in embeddings_in(group["params"]):
                self._embeddings += sharing
                feeds.append(
                    (Replica if is_geo else SparseGradients)(sharing, functools.partial(rule, True))
                )
            name = f"{self._name} group {number}"
            if not (
                dense := [each for each in group["params"] if each.requires_grad and each.numel()]
            ):
                continue
            if is_geo:
                feeds.append(changes_of(name, dense, [False] * len(dense)))
            else:
                blocks = Blocks(name, dense, any(each.dtype == torch.float64 for each in dense))
                missed = self._missed[number] = [0] * len(dense)
                feeds.append(
                    DenseGradients(blocks, functools.partial(rule, False), self._clock, missed)
                )
        buffers = _buffers_beside(model, {p for p, _ in parameters_of(self)})
        if unknown := summed - buffers.keys():
            raise ValueError(
                f"summed_buffers has {min(unknown)!r}, which is no buffer that is shared"
            )
        are_summed = [False, *(name in summed for name in buffers)]
        return [
            *feeds,
            changes_of(f"{self._name} buffers", [self._clock, *buffers.values()], are_summed),
        ]

    def _begin(self, description: object) -> None:
        """The first worker's values become the servers'."""
        everyone = allgather_object(description, "ps.DistributedOptimizer", self._process_set)
        if other := next((each for each in everyone if each != everyone[0]), None):
            raise MismatchError(f"workers disagree about the optimizer: {everyone[0]} and {other}")
        if self._team().index == 0:
            self._publish()
        self._team().barrier()
        self._refresh()
        self._team().barrier()

    def _hook_new_parameters(self) -> None:
        pass

    def _flush(self) -> None:
        self._mode.flush()

    def _refresh(self) -> None:
        self._mode.pull()

    def _forget(self) -> None:
        self._mode.forget()

    def _publish(self) -> None:
        for feed in self._mode.feeds:
            feed.publish()


def DistributedOptimizer(
    optimizer: Optimizer,
    model: nn.Module,
    mode: Literal["sync", "async", "half_async", "geo"] = "sync",
    *,
    max_merge: int | None = None,
    send_queue_size: int | None = None,
    k_steps: int | None = None,
    lr_schedule: Callable[[int], float] | None = None,
    summed_buffers: Iterable[str] = (),
    process_set: ProcessSet = global_process_set,
) -> Serving:
    """Moves the optimizer's parameters to the servers. All ranks of `process_set` call it together.

    `lr_schedule(global_step)` gives the factor for each group's first learning rate. The changes
    of buffers are averaged over the workers, or summed for those named in `summed_buffers`.
    """
    _, names = read_models(optimizer, model)
    given = {"max_merge": max_merge, "send_queue_size": send_queue_size, "k_steps": k_steps}
    settings = _checked_settings(
        mode, {key: value for key, value in given.items() if value is not None}
    )
    _check_groups(optimizer, mode)
    members_of(process_set)
    serving = Serving.around(optimizer, names, _NoHooks(1), [model])
    # Ranks with other models, such as a pipeline's other stages, must not take the same name.
    outline = [(name, tuple(each.shape)) for each, name in names.items()]
    digest = zlib.crc32(repr((outline, process_set)).encode())
    name = f"optimizer {digest:08x}"
    serving._name = f"{name}-{naming.count_use(name)}"
    serving._process_set, serving._lr_schedule = process_set, lr_schedule
    serving._clock = torch.zeros((), dtype=torch.float64, device="cpu")
    feeds = serving._make_feeds(model, mode == "geo", set(summed_buffers))
    serving._mode = _MODES[mode][0](feeds, functools.partial(Serving._team, weakref.proxy(serving)))
    vars(serving._mode).update(settings)
    if not session.is_late():
        serving._begin((mode, settings, [str(feed.spec) for feed in feeds]))
    keeping.users.add(serving)
    return serving


def _checked_settings(mode: str, given: dict[str, int]) -> dict[str, int]:
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    defaults = _MODES[mode][1]
    for name, value in given.items():
        if name not in defaults:
            raise ValueError(f"{name} has no meaning in the mode {mode!r}")
        checked_passes(value, name)
    settings = defaults | given
    if mode == "async" and settings["max_merge"] > settings["send_queue_size"]:
        if len(given) == 2:
            raise ValueError("max_merge cannot be above send_queue_size")
        return dict.fromkeys(settings, next(iter(given.values())))
    return settings


def _check_groups(optimizer: Optimizer, mode: str) -> None:
    for group in optimizer.param_groups:
        has_dense = any(each.numel() for each in group["params"])
        if mode != "geo" or embeddings_in(group["params"]):
            rule_for(optimizer, group, 1, is_sparse=False)
        if has_dense and isinstance(optimizer, torch.optim.SparseAdam | torch.optim.LBFGS):
            raise ValueError(f"{type(optimizer).__name__} cannot step dense parameters here")
        if any(each.is_complex() for each in group["params"]):
            raise ValueError("the servers hold real numbers only")


def _buffers_beside(model: nn.Module, parameters: set[Tensor]) -> dict[str, Tensor]:
    """All of them if it has the whole model. Else those of the modules whose parameters it has."""
    is_whole = parameters >= {each for each in model.parameters() if each.requires_grad}
    saved = model.state_dict(keep_vars=True).keys()
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if not isinstance(module, Embedding)
        and (is_whole or not parameters.isdisjoint(module.parameters(recurse=False)))
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name in saved and buffer.dtype != torch.bool and not buffer.is_complex()
    }
