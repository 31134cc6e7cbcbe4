"""An optimizer whose state is divided among the ranks."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._common import handles, naming
from shoal._common.grid import Grid
from shoal._common.ops import Average, Max, Sum
from shoal.torch._optimizers import base
from shoal.torch._optimizers.arguments import checked_passes, names_of
from shoal.torch._optimizers.buckets import Bucket, fill_buckets
from shoal.torch._optimizers.gradients import Reducing
from shoal.torch._optimizers.hooks import Finish
from shoal.torch._optimizers.reduction import Reduction
from shoal.torch._tensors import collectives

# Their updates depend on a parameter's shape, or on all parameters.
_NOT_ELEMENTWISE = ("LBFGS", "Adafactor", "Muon", "SparseAdam")


class _Scattering(Reduction):
    buckets: dict[Tensor, Bucket]

    def start(self, parameter: Tensor, name: str) -> Finish:
        bucket = self.buckets[parameter]
        bucket.add_gradient(parameter, self.op)
        if parameter.grad is not None and parameter.is_cpu:
            self._previous[name] = parameter.grad
        return bucket.finish_reduction

    def forget(self) -> None:
        for bucket in dict.fromkeys(self.buckets.values()):
            bucket.forget()


class Sharded(Reducing):
    """Its groups hold the shards in place of the parameters, and so does its `state`."""

    # The parameters that each group had, frozen ones included, and their buckets.
    _members: list[list[Tensor]]
    _buckets: list[list[Bucket]]
    _grid: Grid

    def synchronize(self) -> None:
        """Finishes reducing the gradients into the shards'. The model's stay this rank's own.

        If one rank's are not finite, nor are any other's, so that a grad scaler skips on all.
        """
        self._reduce()
        if gradients := self._gradients():
            worst = torch.stack([each.sum().float().mul(0).nan_to_num(1) for each in gradients])
            gradients[0].div_(1 - collectives.allreduce(worst.max(), None, "overflow", Max))

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As torch's, over all shards, by the 2-norm. Then step inside `skip_synchronize()`."""
        if not self._is_reduced():
            self._reduce()
        gradients = self._gradients()
        squares = torch.stack([torch.linalg.vector_norm(each).double() ** 2 for each in gradients])
        norm = collectives.allreduce(squares.sum(), None, "gradient norm", Sum).sqrt()
        for each in gradients:
            each.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    @base.runs_step_hooks
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Reduces the gradients, steps this rank's shards, and gathers everyone's."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if not (self._skipping or self._is_reduced()):
            self._reduce()
        self._step_locally(None, options)
        handles.wait_for_all(bucket.start_gathering() for bucket in self._all_buckets())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for parameter in itertools.chain(*self._members):
            if set_to_none or parameter.grad is None:
                parameter.grad = None
            else:
                parameter.grad.zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise ValueError("add groups to the optimizer before it is sharded")

    def consolidate_state_dict(self) -> dict[str, Any]:
        """The state dict of the plain optimizer, in host memory. All ranks call it, and get it."""
        groups = [
            {**group, "params": own}
            for group, own in zip(self.param_groups, self._indices(), strict=True)
        ]
        numbers, state = self._numbers(), {}
        for bucket in self._all_buckets():
            own, count = self.state.get(bucket.shard, {}), len(bucket.parameters)
            columns = {
                key: bucket.whole_of(value)
                if is_shard(value)
                else [_copy(value) for _ in range(count)]
                for key, value in sorted(own.items())
            }
            for index, parameter in enumerate(bucket.parameters if own else ()):
                state[numbers[parameter]] = {key: each[index] for key, each in columns.items()}
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def state_dict(self) -> dict[str, Any]:
        """This rank's shards alone, which fit only this rank of a job of this shape."""
        return super().state_dict() | {"shard": (self._grid.index, self._grid.size)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes one from `state_dict`, `consolidate_state_dict` or the plain optimizer."""
        own = (self._grid.index, self._grid.size)
        if tuple(saved := state_dict.get("shard", own)) != own:
            raise ValueError(
                "this state is shard {} of {}, but this rank has shard {} of {}; ".format(
                    *saved, *own
                )
                + "save consolidate_state_dict() instead"
            )
        super().load_state_dict(state_dict if "shard" in state_dict else self._divide(state_dict))

    def _begin_hooks(self) -> None:
        plain, number = self._wrapped.state_dict(), naming.count_use("(sharded optimizer)")
        names = {
            each: f"{name} (sharded optimizer {number})"
            for each, name in self._parameter_names.items()
        }
        self._members = [group["params"] for group in self.param_groups]
        self._buckets = [
            fill_buckets([p for p in each if p.requires_grad], names) for each in self._members
        ]
        for group, buckets in zip(self.param_groups, self._buckets, strict=True):
            group["params"] = [bucket.shard for bucket in buckets]
            group.pop("param_names", None)
        assert isinstance(self._strategy, _Scattering)
        self._strategy.buckets = {p: each for each in self._all_buckets() for p in each.parameters}
        self.state.clear()
        self._lay_out()
        self.load_state_dict(plain)
        for parameter in self._strategy.buckets:
            self._hook(parameter, self._parameter_names[parameter])

    def _lay_out(self) -> None:
        """For the job's present shape. The state must be loaded afterwards."""
        self._grid = Grid()
        for bucket in self._all_buckets():
            bucket.lay_out(self._grid)

    def _gradient_buckets(self) -> list[list[Tensor]]:
        return [list(bucket.parameters) for bucket in self._all_buckets()]

    def _hook_new_parameters(self) -> None:
        pass

    def _is_reduced(self) -> bool:
        """A step may have been skipped since, and another backward pass have run."""
        return self._synchronized and not self._is_in_flight()

    def _reduce(self) -> None:
        wanted = {each for each in itertools.chain(*self._members) if each.requires_grad}
        if wanted != self._hooks.keys() or not all(map(Bucket.is_in_place, self._all_buckets())):
            raise ValueError(
                "parameters were frozen, unfrozen, moved or cast after their optimizer was sharded"
            )
        super().synchronize()

    def _divide(self, plain: dict[str, Any]) -> dict[str, Any]:
        saved = [group["params"] for group in plain["param_groups"]]
        if list(map(len, saved)) != list(map(len, self._members)):
            raise ValueError("the state's parameter groups differ in size from this optimizer's")
        keys = dict(zip(itertools.chain(*self._members), itertools.chain(*saved), strict=True))
        state = {}
        for number, bucket in enumerate(self._all_buckets()):
            states = [plain["state"].get(keys[each], {}) for each in bucket.parameters]
            if fullest := max(states, key=len):
                state[number] = {key: _merge(bucket, states, key) for key in fullest}
        groups = [
            {k: v for k, v in theirs.items() if k != "param_names"} | {"params": own["params"]}
            for theirs, own in zip(
                plain["param_groups"], super().state_dict()["param_groups"], strict=True
            )
        ]
        return {"state": state, "param_groups": groups}

    def _indices(self) -> list[list[int]]:
        numbers = self._numbers()
        return [[numbers[each] for each in members] for members in self._members]

    def _numbers(self) -> dict[Tensor, int]:
        return {each: number for number, each in enumerate(itertools.chain(*self._members))}

    def _all_buckets(self) -> list[Bucket]:
        return list(itertools.chain(*self._buckets))

    def _gradients(self) -> list[Tensor]:
        return [g for bucket in self._all_buckets() if (g := bucket.shard.grad) is not None]


def is_shard(value: object) -> bool:
    """Of the values in an optimizer's state. The others, such as the step, are common."""
    return isinstance(value, Tensor) and value.dim() > 0


def _copy(value: object) -> object:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _merge(bucket: Bucket, states: list[dict[str, Any]], key: str) -> object:
    """A parameter that has never been stepped gets zeros."""
    pairs = [
        (each[key], p) for each, p in zip(states, bucket.parameters, strict=True) if key in each
    ]
    first = pairs[0][0]
    is_elementwise = key != "step" and all(
        isinstance(value, Tensor) and value.shape == parameter.shape for value, parameter in pairs
    )
    if not is_elementwise:
        return _copy(first)
    defaults = (first.new_zeros(()).expand(each.shape) for each in bucket.parameters)
    return bucket.shard_of([each.get(key, d) for each, d in zip(states, defaults, strict=True)])


def ShardedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    backward_passes_per_step: int = 1,
    op: int = Average,
) -> Sharded:
    """As `DistributedOptimizer`, but each rank keeps the state of only its share of the elements.

    The optimizer must treat each element by itself, as SGD and Adam do.
    """
    models, names = names_of(optimizer, named_parameters)
    if refused := [
        each.__name__ for each in type(optimizer).__mro__ if each.__name__ in _NOT_ELEMENTWISE
    ]:
        raise ValueError(
            f"{refused[0]} cannot be sharded, since it does not work element by element"
        )
    if op not in (Average, Sum):
        raise ValueError("ShardedOptimizer takes op=Average or op=Sum")
    passes = checked_passes(backward_passes_per_step, "backward_passes_per_step")
    return Sharded.around(optimizer, names, _Scattering(passes, op=op), models)
