"""`TorchState`, and the handlers that say how each kind of value is kept."""

import random
from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from shoal._collectives.grid import Grid
from shoal._elastic.group import Group
from shoal._elastic.object_state import ObjectState
from shoal._elastic.packing import Packed
from shoal._elastic.values import Declared, Values, Watch
from shoal.torch._optimizers.gossip import Gossiping
from shoal.torch._optimizers.sharded import Sharded, is_shard
from shoal.torch.elastic import _split_loaders
from shoal.torch.elastic._samplers import ElasticSampler
from shoal.torch.elastic._shards import FlatShard
from shoal.torch.elastic._watches import ModuleWatch, OptimizerWatch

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
    def _install(self, captured: Any) -> None:
        self.value.load_state_dict(captured)
        parameters = [each for group in self.value.param_groups for each in group["params"]]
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
        if isinstance(self.value, np.random.Generator):
            return self.value.bit_generator.state
        is_python = isinstance(self.value, random.Random)
        return self.value.getstate() if is_python else self.value.get_state()

    def _install(self, captured: Any) -> None:
        if isinstance(self.value, np.random.Generator):
            self.value.bit_generator.state = captured
        elif isinstance(self.value, random.Random):
            self.value.setstate(captured)
        else:
            self.value.set_state(captured)


@runtime_checkable
class _Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_Registry = list[tuple[Any, type[StateHandler]]]
_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (Sharded, _ShardedHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
    (torch.amp.GradScaler, _ScalerHandler),
    (
        (torch.Generator, random.Random, np.random.Generator, np.random.RandomState),
        _GeneratorHandler,
    ),
]
_WATCHES: dict[type, Callable[[Any], Watch]] = {
    ModelStateHandler: ModuleWatch,
    OptimizerStateHandler: OptimizerWatch,
}


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler's class. The first that matches is used."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[Any, type[StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


def _handler_class(value: object) -> type[StateHandler] | None:
    stateful = _StreamLoaderHandler if _split_loaders.reads_a_stream(value) else _InCommit
    kinds: _Registry = [*_registry, (_Stateful, stateful)]
    return next((handler for kind, handler in kinds if isinstance(value, kind)), None)


class _HandledValues(Values):
    def __init__(
        self, owner: object, declared: Declared, group: Group, handlers: dict[str, StateHandler]
    ) -> None:
        super().__init__(owner, declared, group)
        self._handlers = handlers

    def per_rank(self) -> set[str]:
        own = set(super().per_rank())
        for name, optimizer in self._gossiping().items():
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

    def are_in_step(self) -> bool:
        strategies = [optimizer._strategy for optimizer in self._gossiping().values()]
        waits = [each.waits_for_peers or each.force_barrier for each in strategies]
        return super().are_in_step() and (not waits or any(waits))

    def is_sharded(self) -> bool:
        has_shards = any(isinstance(each, _ShardedHandler) for each in self._handlers.values())
        return has_shards or super().is_sharded()

    def are_all_packed(self) -> bool:
        return all(type(each).save is _InCommit.save for each in self._handlers.values())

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

    def watchable(self) -> dict[str, object]:
        return {name: each.value for name, each in self._handlers.items() if type(each) in _WATCHES}

    def watch(self, name: str) -> Watch:
        return _WATCHES[type(self._handlers[name])](self._handlers[name].value)

    def _gossiping(self) -> dict[str, Gossiping]:
        values = {name: handler.value for name, handler in self._handlers.items()}
        return {name: value for name, value in values.items() if isinstance(value, Gossiping)}

    def _capture(self, name: str) -> object:
        handler = self._handlers.get(name)
        if isinstance(handler, _InCommit):
            return handler._capture()
        return None if handler else super()._capture(name)

    def _install(self, name: str, packed: Packed) -> None:
        handler = self._handlers.get(name)
        if isinstance(handler, _InCommit):
            handler._install(packed.value(name, borrow=handler._only_copies))
        elif handler is None:
            super()._install(name, packed)


class TorchState(ObjectState):
    """Restores in place: modules, optimizers, random generators, and whatever has `state_dict` and
    `load_state_dict`, under any keyword. Other values are replaced by copies.
    """

    # For a subclass that sets attributes before it calls `__init__`.
    _declared = Declared([])

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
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
        return _HandledValues(self, self._declared, self._journal.group, self._handlers)

    def _has_stock_save(self) -> bool:
        return type(self).save is TorchState.save

    def _assign_handler(self, name: str, value: object) -> None:
        kind = _handler_class(value)
        if kind is None:
            self._handlers.pop(name, None)
        elif type(self._handlers.get(name)) is kind:
            self._handlers[name].set_value(value)
        else:
            self._handlers[name] = kind(value)
