"""What training changes in a module or an optimizer, and `state_dict` leaves out.

Only changes since training began are kept, so a job that is run again with another dropout
rate, say, gets the new one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._elastic.layout import BULK_BYTES
from shoal.torch._optimizers.base import Wrapper

# Under this name a module's state dict has them as an attribute, and an optimizer's as a key.
EXTRAS = "_shoal_extras"
_SIMPLE = (bool, int, float, str, type(None))
# These keep their own counsel, across steps and generations.
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.")


def _is_simple(value: object) -> bool:
    return type(value) in _SIMPLE or (type(value) is tuple and all(map(_is_simple, value)))


def settings_in(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in attributes.items() if key[0] != "_" and _is_simple(each)}


def changed(now: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in now.items() if key not in first or first[key] != each}


class Look(NamedTuple):
    """Quick to take. `buffers` has those that the caller has copied at the same moment."""

    attributes: list[dict[str, Any]]
    are_trained: list[bool]
    buffers: dict[str, Tensor]


class ModuleExtras:
    """Frozen parameters, modes, plain attributes, and small buffers that are not persistent."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        self._parts = {
            path: part
            for path, part in module.named_modules()
            if not type(part).__module__.startswith(_WRAPPERS)
        }
        self._first = {path: settings_in(vars(part)) for path, part in self._parts.items()}
        self._first_caches = {path: _caches(part, vars(part)) for path, part in self._parts.items()}
        self._first_trained = self.look().are_trained
        self._first_buffers = {name: each.clone() for name, each in self.buffers().items()}

    def buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": each
            for path, part in self._parts.items()
            for name in part._non_persistent_buffers_set
            if is_small_buffer(each := part._buffers.get(name))
        }

    def look(self) -> Look:
        attributes = [vars(part).copy() for part in self._parts.values()]
        return Look(attributes, [each.requires_grad for each in self._parameters.values()], {})

    def changes(self, look: Look | None = None) -> dict[str, Any]:
        look = look or self.look()
        now = dict(zip(self._parts, look.attributes, strict=True))
        attributes = {
            path: own
            for path in self._steady(now)
            if (own := changed(settings_in(now[path]), self._first[path]))
        }
        flags = zip(self._parameters, look.are_trained, self._first_trained, strict=True)
        buffers = {
            name: each.detach()
            for name, each in (self.buffers() | look.buffers).items()
            if (first := self._first_buffers.get(name)) is not None
            and each.shape == first.shape
            and not torch.equal(each, first.to(each))
        }
        trained = {name: is_trained for name, is_trained, was in flags if is_trained != was}
        # A job that ends with an evaluation must not resume in that mode.
        has_modes = any(each["training"] for each in now.values())
        return {
            "attributes": attributes,
            "has_modes": has_modes,
            "requires_grad": trained,
            "buffers": buffers,
        }

    def apply(self, changes: dict[str, Any], with_attributes: bool) -> None:
        now = {path: vars(part) for path, part in self._parts.items()}
        for path in self._steady(now) if with_attributes else ():
            wanted = self._first[path] | changes["attributes"].get(path, {})
            mode = {} if changes["has_modes"] else {"training": now[path]["training"]}
            now[path].update(wanted | mode)
        for (name, each), was in zip(self._parameters.items(), self._first_trained, strict=True):
            if each.requires_grad != (is_trained := changes["requires_grad"].get(name, was)):
                each.requires_grad_(is_trained)
        for name, buffer in self.buffers().items():
            saved = changes["buffers"].get(name, self._first_buffers.get(name))
            if saved is not None and saved.shape == buffer.shape:
                buffer.detach().copy_(saved)

    def _steady(self, now: dict[str, dict[str, Any]]) -> list[str]:
        """A part that caches tensors has attributes that describe them, which must stay its own."""
        parts = self._parts.items()
        return [
            path for path, part in parts if _caches(part, now[path]) == self._first_caches[path]
        ]


class OptimizerExtras:
    """Plain attributes, and the parameters of groups that have been added or have grown."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._first = self._own(vars(optimizer))
        self._first_groups = [list(group["params"]) for group in optimizer.param_groups]

    def look(self) -> tuple[dict[str, Any], int]:
        return vars(self._optimizer).copy(), len(self._optimizer.param_groups)

    def changes(
        self,
        parameters: Callable[[], dict[str, Tensor]],
        look: tuple[dict[str, Any], int] | None = None,
    ) -> dict[str, Any]:
        """`parameters` gives those of the state's modules by name."""
        attributes, count = look or self.look()
        groups = [group["params"] for group in self._optimizer.param_groups[:count]]
        named = None
        if _ids(groups) != _ids(self._first_groups):
            names = {each: name for name, each in parameters().items()}
            named = [[names.get(each) for each in group] for group in groups]
        return {"attributes": changed(self._own(attributes), self._first), "groups": named}

    def apply(
        self,
        changes: dict[str, Any],
        parameters: Callable[[], dict[str, Tensor]],
        with_attributes: bool,
    ) -> None:
        optimizer, wanted = self._optimizer, self._first_groups
        if with_attributes:
            vars(optimizer).update(self._first | changes["attributes"])
        groups = optimizer.param_groups
        if named := changes["groups"]:
            known = parameters()
            if not all(name in known for group in named for name in group):
                return  # The script must have made the same groups, or loading will say so.
            wanted = [[known[name] for name in group] for group in named]
        if _ids(wanted) == _ids([group["params"] for group in groups]):
            return
        del groups[len(wanted) :]
        for group, members in zip(groups, wanted, strict=False):
            group["params"] = list(members)
        for members in wanted[len(groups) :]:
            optimizer.add_param_group({"params": members})
        if isinstance(optimizer, Wrapper):
            optimizer._drop_hooks_of_others()

    def _own(self, attributes: dict[str, Any]) -> dict[str, Any]:
        shoals = self._optimizer._added if isinstance(self._optimizer, Wrapper) else ()
        return {key: each for key, each in settings_in(attributes).items() if key not in shoals}


def _ids(groups: list[list[Tensor]]) -> list[list[int]]:
    return [list(map(id, group)) for group in groups]


def is_small_buffer(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return (
        type(buffer) is Tensor
        and buffer.layout is torch.strided
        and not buffer.is_meta
        and buffer.nbytes < BULK_BYTES
    )


def _caches(part: nn.Module, attributes: dict[str, Any]) -> dict[str, object]:
    """The shapes of its tensors that are in no state dict."""
    loose = attributes | {
        name: part._buffers.get(name) for name in part._non_persistent_buffers_set
    }
    return {name: each.shape for name, each in loose.items() if type(each) is Tensor}
