"""Tells whether a module or an optimizer has changed since a step ended, for bookmarks.

One that is small enough is simply copied, so that even a finished update can be undone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._elastic.bookmarks import Unmarkable
from shoal.runtime.devices import streams
from shoal.torch._internals import version_of
from shoal.torch._optimizers.arguments import members_of
from shoal.torch.elastic._extras import EXTRAS, Look, ModuleExtras, OptimizerExtras, is_small_buffer

COPIED_BYTES = 2 << 20
# A write through `.data`, as when averaged weights are swapped in, leaves the version as it is. So
# a few elements of so many of a module's parameters are noted too.
_PROBED_PARAMETERS, _PROBED_ELEMENTS = 16, 8


class _ModuleMark(NamedTuple):
    versions: list[int]
    probes: list[Tensor]
    copies: list[Tensor]
    look: Look


class _OptimizerMark(NamedTuple):
    options: list[dict[str, Any]]
    look: tuple[dict[str, Any], int]
    # A copy of its state, or else the versions of the tensors in it.
    state: dict[Tensor, dict[str, Any]] | None
    versions: list[int]
    steps_begun: int
    steps_ended: int


class ModuleWatch:
    """The forward pass changes buffers, so the small ones are copied, with one call for all."""

    def __init__(self, module: nn.Module, extras: ModuleExtras) -> None:
        self._module, self._extras = module, extras
        entries = module.state_dict(keep_vars=True)
        if not all(map(_is_plain, entries.values())):
            raise Unmarkable("a module has extra state, or unusual tensors")
        self._addresses = _addresses(entries)
        is_small = sum(each.nbytes for each in entries.values()) <= COPIED_BYTES
        self._has_loose_buffers = bool(extras.buffers())
        copied = {
            name: each
            for name, each in entries.items()
            if each.is_contiguous() and (is_small or is_small_buffer(each))
        }
        self._fixed = [each for name, each in entries.items() if name not in copied]
        self._copied = _by_kind((name, each.detach().view(-1)) for name, each in copied.items())
        trained = [each.detach() for each in self._fixed if each.requires_grad and each.numel()]
        probed = trained[:: -(-len(trained) // _PROBED_PARAMETERS) or 1]
        self._probes = _by_kind((str(n), _first_elements(each)) for n, each in enumerate(probed))

    def mark(self) -> _ModuleMark:
        versions = list(map(version_of, self._fixed))
        probes, copies = _concatenated(self._probes), _concatenated(self._copied)
        look = self._extras.look()
        # Those outside the state dict are looked up each time, since a module may replace them.
        for name, each in self._extras.buffers().items() if self._has_loose_buffers else ():
            look.buffers[name] = each.detach().clone(memory_format=torch.contiguous_format)
        return _ModuleMark(versions, probes, copies, look)

    def is_at(self, mark: _ModuleMark, is_script_paused: bool) -> bool:
        for device in {each.device for each in self._fixed if each.is_cuda}:
            streams.wait_for_all(device)
        return (
            _addresses(self._module.state_dict()) == self._addresses
            and all(map(_same_bits, _concatenated(self._probes), mark.probes))
            and list(map(version_of, self._fixed)) == mark.versions
        )

    def capture_at(self, mark: _ModuleMark) -> dict[str, Any]:
        entries = self._module.state_dict()
        for views, concatenated in zip(self._copied, mark.copies, strict=True):
            for name, copy in zip(views, _split(concatenated, views), strict=True):
                entries[name] = copy.view(entries[name].shape)
        if hasattr(entries, "__dict__"):
            setattr(entries, EXTRAS, self._extras.changes(mark.look))
        return entries

    def undo(self, mark: _ModuleMark) -> bool:
        """Most models have changed only in tensors that the mark has copied."""
        now, loose, marked = self._extras.look(), self._extras.buffers(), mark.look.buffers
        if not (
            now.are_trained == mark.look.are_trained
            and all(map(_same_objects, now.attributes, mark.look.attributes))
            and loose.keys() == marked.keys()
            and all(_same_bits(each, marked[name]) for name, each in loose.items())
        ):
            return False
        for views, concatenated in zip(self._copied, mark.copies, strict=True):
            for view, copy in zip(views.values(), _split(concatenated, views), strict=True):
                view.copy_(copy)
        self._module.zero_grad()
        return True

    def close(self) -> None:
        pass


class OptimizerWatch:
    def __init__(
        self,
        optimizer: Optimizer,
        extras: OptimizerExtras,
        parameters: Callable[[], dict[str, Tensor]],
    ) -> None:
        self._optimizer, self._extras, self._parameters = optimizer, extras, parameters
        size = sum(each.nbytes for each in members_of(optimizer))
        self._is_small = size <= COPIED_BYTES and type(optimizer).state_dict is Optimizer.state_dict
        self._steps_begun = self._steps_ended = 0
        self._hooks = (
            optimizer.register_step_pre_hook(self._note_beginning),
            optimizer.register_step_post_hook(self._note_end),
        )

    def mark(self) -> _OptimizerMark:
        options = [_options_of(group) for group in self._optimizer.param_groups]
        state = _copy_of(self._optimizer.state) if self._is_small else None
        versions = self._versions() if state is None else []
        steps = self._steps_begun, self._steps_ended
        return _OptimizerMark(options, self._extras.look(), state, versions, *steps)

    def is_at(self, mark: _OptimizerMark, is_script_paused: bool) -> bool:
        if len(self._optimizer.param_groups) < len(mark.options):
            return False
        if mark.state is not None:
            return True
        # An operation that is under way has not changed its tensor's version yet.
        is_at_rest = is_script_paused or self._steps_begun == mark.steps_begun
        has_stepped = self._steps_ended != mark.steps_ended
        return is_at_rest and not has_stepped and self._versions() == mark.versions

    def capture_at(self, mark: _OptimizerMark) -> dict[str, Any]:
        captured = self._optimizer.state_dict()
        # Groups may have been added since.
        groups = zip(captured["param_groups"], mark.options, strict=False)
        captured = captured | {"param_groups": [now | then for now, then in groups]}
        if mark.state is not None:
            state = _copy_of(mark.state) or {}  # An optimizer takes over the tensors that it loads.
            numbers = (number for group in captured["param_groups"] for number in group["params"])
            pairs = zip(numbers, members_of(self._optimizer), strict=False)
            captured["state"] = {n: state[each] for n, each in pairs if each in state}
        return captured | {EXTRAS: self._extras.changes(self._parameters, mark.look)}

    def undo(self, mark: _OptimizerMark) -> bool:
        """Only loading makes a distributed optimizer drop its unfinished reductions."""
        return False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _versions(self) -> list[int]:
        states = (each for each in self._optimizer.state.values() if isinstance(each, dict))
        return [
            version_of(each) for state in states for each in state.values() if type(each) is Tensor
        ]

    def _note_beginning(self, *_: object) -> None:
        self._steps_begun += 1

    def _note_end(self, *_: object) -> None:
        self._steps_ended += 1


def _copy_of(states: dict[Tensor, Any]) -> dict[Tensor, dict[str, Any]] | None:
    """None if they hold more than tensors and numbers, or have keys that are no parameters."""
    copies: dict[Tensor, dict[str, Any]] = {}
    for parameter, state in states.items():
        if not (isinstance(parameter, Tensor) and isinstance(state, dict)):
            return None
        copies[parameter] = copy = state.copy()
        for key, value in state.items():
            if type(value) is Tensor:
                copy[key] = value.clone()
            elif not isinstance(value, int | float | None):
                return None
    return copies


def guard_step(optimizer: Optimizer, guard: Callable[[], None]) -> Callable[[], None]:
    """Calls it when a step has its gradients, and has changed nothing. The result undoes that."""

    def guarded(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            guard()
            return loss

        return run

    def before_step(_: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if closure := options.get("closure"):
            return arguments, options | {"closure": guarded(closure)}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], guarded(arguments[1]), *arguments[2:]), options
        guard()
        return None

    return optimizer.register_step_pre_hook(before_step).remove


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A script may set the next step's learning rate before anything else."""
    options = group.copy()
    del options["params"]
    if isinstance(options.get("lr"), Tensor):
        options["lr"] = options["lr"].clone()
    return options


def _is_plain(value: Any) -> bool:
    is_ordinary = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return is_ordinary and not (value.is_inference() or value.is_quantized or value.is_meta)


def _addresses(entries: dict[str, Any]) -> dict[str, int]:
    return {name: each.data_ptr() for name, each in entries.items()}


def _first_elements(tensor: Tensor) -> Tensor:
    row = tensor[(0,) * (tensor.dim() - 1)] if tensor.dim() else tensor[None]
    return row[:_PROBED_ELEMENTS]


def _by_kind(views: Iterable[tuple[str, Tensor]]) -> list[dict[str, Tensor]]:
    groups: dict[object, dict[str, Tensor]] = defaultdict(dict)
    for name, view in views:
        groups[view.device, view.dtype][name] = view
    return list(groups.values())


def _concatenated(groups: list[dict[str, Tensor]]) -> list[Tensor]:
    return [torch.cat(list(views.values())) for views in groups]


def _split(concatenated: Tensor, views: dict[str, Tensor]) -> tuple[Tensor, ...]:
    return concatenated.split_with_sizes([len(each) for each in views.values()])


def _same_objects(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(each is second[key] for key, each in first.items())


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(
        *(each.detach().contiguous().view(-1).view(torch.uint8) for each in (first, second))
    )
