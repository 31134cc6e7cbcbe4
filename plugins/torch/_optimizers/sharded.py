"""An optimizer whose state is divided among the ranks."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._collectives import handles, naming
from shoal._collectives.grid import Grid
from shoal._collectives.ops import Average, Max, Sum
from shoal.torch import _internals
from shoal.torch._optimizers.arguments import checked_passes, names_of
from shoal.torch._optimizers.buckets import Bucket, fill_buckets
from shoal.torch._optimizers.hooks import Finish
from shoal.torch._optimizers.pieces import is_shard as is_shard
from shoal.torch._optimizers.pieces import scalars_of, state_apart, stepping_apart
from shoal.torch._optimizers.reducing import Reducing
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
        super().forget()
        for bucket in dict.fromkeys(self.buckets.values()):
            bucket.forget()


class Sharded(Reducing):
    """Its groups hold the shards in place of the parameters, and so does its `state`."""

    # The parameters that each group had, frozen ones included, and their buckets.
    _members: list[list[Tensor]]
    _buckets: list[list[Bucket]]
    _grid: Grid
    # Those that no rank has a gradient for.
    _absent: set[Tensor]
    _strategy: _Scattering

    def synchronize(self) -> None:
        """Finishes reducing the gradients into the shards'. The model's stay this rank's own.

        If one rank's are not finite, nor are any other's, so that a grad scaler skips on all.
        """
        self._reduce()
        if gradients := self._gradients():
            # In float16, the sum of finite numbers would often overflow.
            sums = [g.sum(dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients]
            worst = torch.stack([each.float().mul(0).nan_to_num(1) for each in sums])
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

    @_internals.runs_step_hooks
    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        """Reduces the gradients, steps this rank's shards, and gathers everyone's."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if not (self._skipping or self._is_reduced()):
            self._reduce()
        with stepping_apart(self, self._buckets, self._absent):
            self._step_locally(None, options, *arguments)
        handles.wait_for_all(bucket.start_gathering() for bucket in self._all_buckets())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for parameter in self._all_parameters():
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
            own = self.state.get(bucket.shard, {})
            columns = {key: bucket.whole_of(own[key]) for key in sorted(own) if is_shard(own[key])}
            for index, scalars in enumerate(scalars_of(own, bucket)):
                if scalars is not None and (scalars or columns):
                    state[numbers[bucket.parameters[index]]] = {
                        **{key: _copy(each) for key, each in scalars.items()},
                        **{key: each[index] for key, each in columns.items()},
                    }
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def state_dict(self) -> dict[str, Any]:
        """This rank's shards alone, which fit only this rank of a job of this shape."""
        return super().state_dict() | {"shard": (self._grid.index, self._grid.size)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes one from `state_dict`, `consolidate_state_dict` or the plain optimizer."""
        if "shard" in state_dict:
            _require_shard(tuple(state_dict["shard"]), self._grid)
        super().load_state_dict(state_dict if "shard" in state_dict else self._divide(state_dict))

    @property
    def _is_as_plain(self) -> bool:
        return False

    def _to_copy(self) -> dict[str, Any]:
        own = {"_members": self._members, "_buckets": self._buckets, "_grid": self._grid}
        return super()._to_copy() | own

    def _from_copy(self, attributes: dict[str, Any]) -> None:
        super()._from_copy(attributes)
        self._note_buckets()

    def _all_parameters(self) -> list[Tensor]:
        return list(itertools.chain(*self._members))

    def _leave_out(self, absent: list[Tensor]) -> None:
        self._absent = set(absent)

    def _wake(self) -> None:
        if self._is_dormant:
            _require_shard((self._grid.index, self._grid.size), Grid())
            number = naming.count_use("(sharded optimizer)")
            for bucket in self._all_buckets():
                bucket.name += f" (copy {number})"
        else:
            self._shard()
        super()._wake()

    def _begin_hooks(self) -> None:
        for parameter in self._strategy.buckets:
            self._hook(parameter, self._parameter_names[parameter])
        super()._begin_hooks()

    def _note_buckets(self) -> None:
        self._strategy.buckets = {p: each for each in self._all_buckets() for p in each.parameters}
        self._absent = set()

    def _shard(self) -> None:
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
        self._note_buckets()
        self.state.clear()
        self._lay_out()
        self.load_state_dict(plain)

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
        self._wake_if_copied()
        wanted = {each for each in self._all_parameters() if each.requires_grad}
        if wanted != self._hooks.keys() or not all(map(Bucket.is_in_place, self._all_buckets())):
            raise ValueError(
                "parameters were frozen, unfrozen, moved or cast after their optimizer was sharded"
            )
        super().synchronize()

    def _divide(self, plain: dict[str, Any]) -> dict[str, Any]:
        saved = [group["params"] for group in plain["param_groups"]]
        if list(map(len, saved)) != list(map(len, self._members)):
            raise ValueError("the state's parameter groups differ in size from this optimizer's")
        keys = dict(zip(self._all_parameters(), itertools.chain(*saved), strict=True))
        state = {}
        for number, bucket in enumerate(self._all_buckets()):
            states = [plain["state"].get(keys[each], {}) for each in bucket.parameters]
            if any(states):
                state[number] = _merge_all(bucket, states)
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
        return {each: number for number, each in enumerate(self._all_parameters())}

    def _all_buckets(self) -> list[Bucket]:
        return list(itertools.chain(*self._buckets))

    def _gradients(self) -> list[Tensor]:
        return [g for bucket in self._all_buckets() if (g := bucket.shard.grad) is not None]


def _require_shard(saved: tuple[int, ...], grid: Grid) -> None:
    if saved != (grid.index, grid.size):
        raise ValueError(
            f"this state is shard {saved[0]} of {saved[1]}, but this rank has shard {grid.index} "
            f"of {grid.size}; save consolidate_state_dict() instead"
        )


def _copy(value: object) -> object:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _merge_all(bucket: Bucket, states: list[dict[str, Any]]) -> dict[str, Any]:
    merged = {key: _merge(bucket, states, key) for key in max(states, key=len)}
    shards = {key: value for key, value in merged.items() if is_shard(value)}
    scalars = [
        {key: _copy(value) for key, value in each.items() if key not in shards} if each else None
        for each in states
    ]
    return merged if all(each == scalars[0] for each in scalars) else state_apart(shards, scalars)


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
