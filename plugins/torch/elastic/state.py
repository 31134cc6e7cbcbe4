"""`TorchState`, and the handlers that say how each kind of value is kept."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shoal._collectives.grid import Grid
from shoal._collectives.process_sets import global_process_set
from shoal._elastic import in_place
from shoal._elastic.group import Group
from shoal._elastic.object_state import ObjectState
from shoal._elastic.packing import Packed
from shoal._elastic.values import Declared, Replica, Values, Watch
from shoal.runtime.base.errors import StateError
from shoal.torch._diloco.optimizer import DiLoCo, InElasticState
from shoal.torch._optimizers.arguments import members_of
from shoal.torch._optimizers.gossip import Gossiping
from shoal.torch._optimizers.reducing import Reducing
from shoal.torch._optimizers.sharded import Sharded, is_shard
from shoal.torch.elastic import _split_loaders
from shoal.torch.elastic._arrays import arrays
from shoal.torch.elastic._extras import EXTRAS, ModuleExtras, OptimizerExtras
from shoal.torch.elastic._samplers import ElasticSampler
from shoal.torch.elastic._shards import FlatShard
from shoal.torch.elastic._watches import ModuleWatch, OptimizerWatch, guard_step

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class StateHandler:
    """A subclass keeps its own copy of `value`, in this process, and shares it by itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _InCommit(StateHandler):
    """Puts the value into the commit, which is saved, restored and shared as a whole."""

    _only_copies = False

    def save(self) -> None:
        pass

    def restore(self) -> None:
        pass

    def sync(self) -> None:
        pass

    def _capture(self) -> object:
        return self.value.state_dict()

    def _install(self, captured: Any) -> None:
        self.value.load_state_dict(captured)


class ModelStateHandler(_InCommit):
    _only_copies = True

    def _install(self, captured: Any) -> None:
        self.value.load_state_dict(captured)
        self.value.zero_grad()


class OptimizerStateHandler(_InCommit):
    def _make_room(self) -> None:
        """A GPU has none for the old state beside the new. Others may load into what they have."""
        loaders = (kind for kind in type(self.value).__mro__ if "load_state_dict" in vars(kind))
        if _is_on_gpu(self.value) and all(
            kind.__module__.startswith(("torch.optim.", "shoal.")) for kind in loaders
        ):
            self.value.state.clear()

    def _install(self, captured: Any) -> None:
        self.value.load_state_dict(captured)
        parameters = members_of(self.value)
        numbers = [each for group in captured["param_groups"] for each in group["params"]]
        for parameter, number in zip(parameters, numbers, strict=True):
            parameter.grad = None
            # Loading casts the state to the parameter's dtype, which would round a wider one.
            for key, saved in captured["state"].get(number, {}).items():
                loaded = self.value.state[parameter].get(key)
                if (
                    torch.is_tensor(saved)
                    and torch.is_tensor(loaded)
                    and saved.dtype != loaded.dtype
                ):
                    self.value.state[parameter][key] = saved.to(loaded.device)


class _ShardedHandler(OptimizerStateHandler):
    def sync(self) -> None:
        """Without a commit to resume from, the shards may still be laid out for another size."""
        if not self.value.state:
            self._follow_job()

    def _capture(self) -> object:
        captured, buckets = self.value.state_dict(), self.value._all_buckets()
        state = {
            number: {
                key: FlatShard(each, buckets[number].share, buckets[number].count)
                if is_shard(each)
                else each
                for key, each in values.items()
            }
            for number, values in captured["state"].items()
        }
        return {"state": state, "param_groups": captured["param_groups"]}

    def _install(self, captured: Any) -> None:
        self._follow_job()
        super()._install(captured | {"shard": self.value.state_dict()["shard"]})
        self.value.zero_grad()

    def _follow_job(self) -> None:
        if vars(self.value._grid) != vars(Grid()):
            self.value._lay_out()


class SamplerStateHandler(_InCommit):
    def sync(self) -> None:
        self.value.reset()


class _StreamLoaderHandler(_InCommit):
    def _capture(self) -> object:
        return _split_loaders.capture(self.value)

    def _install(self, captured: Any) -> None:
        _split_loaders.install(self.value, captured)


class _ScalerHandler(_InCommit):
    def _install(self, captured: Any) -> None:
        self.value.load_state_dict(captured)
        # A step that was cut short may have unscaled already.
        getattr(self.value, "_per_optimizer_states", {}).clear()


class _GeneratorHandler(_InCommit):
    def _capture(self) -> object:
        return in_place.generator_state(self.value)

    def _install(self, captured: Any) -> None:
        in_place.set_generator_state(self.value, captured)


_Registry = list[tuple[Any, type[StateHandler]]]
_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (Sharded, _ShardedHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (torch.amp.GradScaler, _ScalerHandler),
    ((torch.Generator, *in_place.GENERATORS), _GeneratorHandler),
]
_Extras = ModuleExtras | OptimizerExtras


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler's class. The first that matches is used."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[Any, type[StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


def _handler_class(value: object) -> type[StateHandler] | None:
    stateful = _StreamLoaderHandler if _split_loaders.reads_a_stream(value) else _InCommit
    kinds: _Registry = [*_registry, (in_place.Stateful, stateful)]
    return next((handler for kind, handler in kinds if isinstance(value, kind)), None)


class _HandledValues(Values):
    def __init__(
        self,
        owner: object,
        declared: Declared,
        group: Group,
        handlers: dict[str, StateHandler],
        extras: dict[str, _Extras],
    ) -> None:
        super().__init__(owner, declared, group)
        self._handlers, self._extras = handlers, extras

    def decentralized(self) -> set[str]:
        own = set(super().decentralized())
        for name, optimizer in (self._of_kind(Gossiping) | self._of_kind(DiLoCo)).items():
            parts = {
                id(part) for model in optimizer._models if (m := model()) for part in m.modules()
            }
            own |= {name} | {
                other
                for other, handler in self._handlers.items()
                if isinstance(handler.value, torch.nn.Module)
                and not parts.isdisjoint(map(id, handler.value.modules()))
            }
        return own

    def replica_optimizers(self) -> list[Replica]:
        found = self._of_kind(DiLoCo).values()
        if found and (self._declared.decentralized or self._of_kind(Gossiping)):
            raise StateError("a state with DiLoCoOptimizer can have no other decentralized values")
        return list(map(InElasticState, found))

    def are_in_step(self) -> bool:
        strategies = [optimizer._strategy for optimizer in self._of_kind(Gossiping).values()]
        waits = [each.waits_for_peers or each.force_barrier for each in strategies]
        return super().are_in_step() and (not waits or any(waits))

    def is_sharded(self) -> bool:
        has_shards = any(isinstance(each, _ShardedHandler) for each in self._handlers.values())
        return has_shards or super().is_sharded()

    def are_all_packed(self) -> bool:
        methods = {(type(each).save, type(each).restore) for each in self._handlers.values()}
        return methods <= {(_InCommit.save, _InCommit.restore)}

    def trained(self) -> set[str]:
        optimizers = self._of_kind(torch.optim.Optimizer)
        members = {p for each in optimizers.values() for p in members_of(each)}
        members |= {p for each in self._of_kind(Sharded).values() for p in each._parameter_names}
        modules = self._of_kind(torch.nn.Module)
        return set(optimizers) | {
            name for name, each in modules.items() if not members.isdisjoint(each.parameters())
        }

    def replicas(self) -> dict[str, Any]:
        """Those of optimizers whose gradients Shoal or DistributedDataParallel averages."""
        wrapped = self._of_kind(torch.nn.parallel.DistributedDataParallel).values()
        averaged = {
            each
            for module in wrapped
            if module.process_group.size() == self._group.size()
            for each in module._module_parameters
        }
        names, found = {each: name for name, each in self._parameters().items()}, {}
        for name, optimizer in self._of_kind(torch.optim.Optimizer).items():
            is_reducing = isinstance(optimizer, Reducing)
            is_global = is_reducing and optimizer._strategy.process_set is global_process_set
            for number, parameter in enumerate(members_of(optimizer)):
                if is_global or parameter in averaged:
                    label = names.get(parameter, f"{name}'s parameter {number}")
                    found[label] = parameter.detach()
                    for key, each in optimizer.state.get(parameter, {}).items():
                        found[f"{name}'s {key} of {label}"] = each
        plain = {name: arrays.plain(each) for name, each in found.items()}
        return {name: each for name, each in plain.items() if each is not None}

    def note_start(self) -> None:
        for name, extras in self._extras.items():
            self._extras[name] = type(extras)(self._handlers[name].value)

    def note_overwritten(self, names: list[str]) -> None:
        kinds = {name: type(each) for name, each in self._handlers.items()}
        generators = [name for name in names if kinds.get(name) is _GeneratorHandler]
        in_place.warn_of_overwritten(generators, self._group)

    def sync_unpacked(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
            handler.save()

    def options(self, name: str) -> object:
        """Learning rates follow the common step count, though the rest is a rank's own."""
        if not isinstance(value := getattr(self.owner, name), torch.optim.Optimizer):
            return None
        return [{k: v for k, v in group.items() if k != "params"} for group in value.param_groups]

    def set_options(self, name: str, options: Any) -> None:
        optimizer = getattr(self.owner, name)
        optimizer.zero_grad()
        for group, each in zip(optimizer.param_groups, options, strict=True):
            group.update(each)

    def guard_updates(self, guard: Callable[[], None]) -> list[Callable[[], None]]:
        optimizers, watched = self._of_kind(torch.optim.Optimizer), self.watchable()
        on_gpu = (each for name, each in optimizers.items() if name in watched and _is_on_gpu(each))
        return [guard_step(each, guard) for each in on_gpu]

    def watchable(self) -> dict[str, object]:
        kept = self._declared.per_rank
        return {name: self._handlers[name].value for name in self._extras if name not in kept}

    def watch(self, name: str) -> Watch:
        value, extras = self._handlers[name].value, self._extras[name]
        if isinstance(extras, ModuleExtras):
            return ModuleWatch(value, extras)
        return OptimizerWatch(value, extras, self._parameters)

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {n: each.value for n, each in self._handlers.items() if isinstance(each.value, kind)}

    def _parameters(self) -> dict[str, torch.Tensor]:
        modules = self._of_kind(torch.nn.Module).items()
        return {f"{name}.{key}": p for name, each in modules for key, p in each.named_parameters()}

    def _capture(self, name: str) -> object:
        handler, extras = self._handlers.get(name), self._extras.get(name)
        if not isinstance(handler, _InCommit):
            return None if handler else super()._capture(name)
        captured: Any = handler._capture()
        if isinstance(extras, OptimizerExtras):
            return captured | {EXTRAS: extras.changes(self._parameters)}
        if extras and hasattr(captured, "__dict__"):
            setattr(captured, EXTRAS, extras.changes())
        return captured

    def _install(self, name: str, packed: Packed, is_sync: bool) -> None:
        if isinstance(handler := self._handlers.get(name), _InCommit):
            if isinstance(handler, OptimizerStateHandler):
                handler._make_room()
            self._load(name, packed.value(name, borrow=handler._only_copies), is_sync)
        elif handler is None:
            super()._install(name, packed, is_sync)

    def _load(self, name: str, captured: Any, is_sync: bool) -> None:
        handler, extras = self._handlers[name], self._extras.get(name)
        assert isinstance(handler, _InCommit)
        # A reset callback may have set attributes by rank, so a sync leaves those alone.
        if isinstance(extras, OptimizerExtras) and EXTRAS in captured:
            extras.apply(captured.pop(EXTRAS), self._parameters, not is_sync)
        elif isinstance(extras, ModuleExtras) and hasattr(captured, EXTRAS):
            extras.apply(getattr(captured, EXTRAS), not is_sync)
        handler._install(captured)


def _is_on_gpu(optimizer: torch.optim.Optimizer) -> bool:
    return any(each.is_cuda for each in members_of(optimizer))


class TorchState(ObjectState):
    """Restores in place: modules, optimizers, random generators, and whatever has `state_dict` and
    `load_state_dict`, under any keyword. Other values are replaced by copies.
    """

    # For a subclass that sets attributes before it calls `__init__`.
    _declared = Declared([])

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        self._extras: dict[str, _Extras] = {}
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # Counters change on every step, and need no search.
        if type(value) not in (int, float) and name in self._declared.names:
            self._assign_handler(name, value)
        super().__setattr__(name, value)

    def save(self) -> None:
        super().save()
        for handler in self._handlers.values():
            handler.save()

    def restore(self) -> None:
        super().restore()
        for handler in self._handlers.values():
            handler.restore()

    def sync(self) -> None:
        super().sync()
        self._tracked_values().sync_unpacked()

    def _tracked_values(self) -> Values:
        return _HandledValues(
            self, self._declared, self._journal.group, self._handlers, self._extras
        )

    def _has_stock_methods(self) -> bool:
        return (type(self).save, type(self).restore) == (TorchState.save, TorchState.restore)

    def _assign_handler(self, name: str, value: Any) -> None:
        kind, earlier = _handler_class(value), self._handlers.get(name)
        if not (earlier and earlier.value is value):
            self._extras.pop(name, None)
            if kind in (ModelStateHandler, OptimizerStateHandler):
                self._extras[name] = (
                    ModuleExtras if kind is ModelStateHandler else OptimizerExtras
                )(value)
        if kind is None:
            self._handlers.pop(name, None)
        elif type(self._handlers.get(name)) is kind:
            self._handlers[name].set_value(value)
        else:
            self._handlers[name] = kind(value)
