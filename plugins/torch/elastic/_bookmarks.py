"""Finds the state of the last finished step again, in the middle of the next.

A copy after every step would cost too much. But weights and optimizers change only late in a step,
so a *bookmark* copies the rest, which is small, and notes enough to tell whether they have.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.torch.elastic._packing import BULK_BYTES, Packed

# Above this, the values that are neither modules nor optimizers are not copied.
_MOST_BYTES = 16 << 20
# A write through `.data`, as when averaged weights are swapped in, leaves the version as it is. So
# a few elements of so many of a module's parameters are noted too.
_PROBED_PARAMETERS, _PROBED_ELEMENTS = 16, 8


class Unmarkable(Exception):
    """The state holds something that can change unseen."""


class _ModuleMark(NamedTuple):
    versions: list[int]
    probes: list[Tensor]
    buffers: list[Tensor]


class Bookmark(NamedTuple):
    rest: Packed
    modules: dict[str, _ModuleMark]
    options: dict[str, list[dict[str, Any]]]
    steps_begun: int
    steps_ended: int


class _ModuleWatch:
    """The forward pass changes buffers, so the small ones are copied, with one call for all."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        entries = module.state_dict(keep_vars=True)
        if not all(map(_is_plain, entries.values())):
            raise Unmarkable
        self._addresses = _addresses(entries)
        copied = {name: each for name, each in entries.items() if _is_small_buffer(each)}
        self._fixed = [each for name, each in entries.items() if name not in copied]
        self._buffers = _by_kind((name, each.detach().view(-1)) for name, each in copied.items())
        trained = [each.detach() for each in self._fixed if each.requires_grad and each.numel()]
        probed = trained[:: -(-len(trained) // _PROBED_PARAMETERS) or 1]
        self._probes = _by_kind((str(n), _first_elements(each)) for n, each in enumerate(probed))

    def mark(self) -> _ModuleMark:
        versions = [each._version for each in self._fixed]
        return _ModuleMark(versions, _concatenated(self._probes), _concatenated(self._buffers))

    def is_at(self, mark: _ModuleMark) -> bool:
        for device in {each.device for each in self._fixed if each.is_cuda}:
            torch.cuda.synchronize(device)
        return (
            _addresses(self._module.state_dict()) == self._addresses
            and all(map(_same_bits, _concatenated(self._probes), mark.probes))
            and [each._version for each in self._fixed] == mark.versions
        )

    def state_dict_at(self, mark: _ModuleMark) -> dict[str, Any]:
        entries = self._module.state_dict()
        for views, concatenated in zip(self._buffers, mark.buffers, strict=True):
            copies = concatenated.split([len(each) for each in views.values()])
            for name, copy in zip(views, copies, strict=True):
                entries[name] = copy.view(entries[name].shape)
        return entries


class Bookmarker:
    """Good for as long as the modules keep their tensors. It may raise Unmarkable."""

    def __init__(self, large: dict[str, Any], pack_the_rest: Callable[[], Packed]) -> None:
        """`large` has the state's modules and optimizers."""
        self._pack_the_rest = pack_the_rest
        self._watches = {n: _ModuleWatch(m) for n, m in large.items() if isinstance(m, nn.Module)}
        self._optimizers = {n: each for n, each in large.items() if isinstance(each, Optimizer)}
        self._steps_begun = self._steps_ended = 0
        self._hooks = [
            hook
            for each in self._optimizers.values()
            for hook in (
                each.register_step_pre_hook(self._note_beginning),
                each.register_step_post_hook(self._note_end),
            )
        ]

    def mark(self) -> Bookmark:
        rest = self._pack_the_rest()
        if rest.tensors:
            if sum(each.nbytes for each in rest.tensors.values()) > _MOST_BYTES:
                raise Unmarkable
            rest.tensors = {name: each.clone() for name, each in rest.tensors.items()}
        modules = {name: watch.mark() for name, watch in self._watches.items()}
        options = {
            name: [_options_of(group) for group in each.param_groups]
            for name, each in self._optimizers.items()
        }
        return Bookmark(rest, modules, options, self._steps_begun, self._steps_ended)

    def holds(self, bookmark: Bookmark, is_script_paused: bool) -> bool:
        """If the script is running, ask again after copying."""
        return (
            all(watch.is_at(bookmark.modules[name]) for name, watch in self._watches.items())
            and all(
                len(self._optimizers[n].param_groups) == len(o) for n, o in bookmark.options.items()
            )
            and self._steps_ended == bookmark.steps_ended
            # An operation that is under way has not changed its tensor's version yet.
            and (is_script_paused or self._steps_begun == bookmark.steps_begun)
        )

    def pack(self, bookmark: Bookmark) -> Packed:
        packed = Packed(dict(bookmark.rest.objects), dict(bookmark.rest.tensors))
        for name, watch in self._watches.items():
            packed.add(name, watch.state_dict_at(bookmark.modules[name]))
        for name, optimizer in self._optimizers.items():
            captured = optimizer.state_dict()
            groups = zip(captured["param_groups"], bookmark.options[name], strict=True)
            packed.add(name, captured | {"param_groups": [now | then for now, then in groups]})
        return packed

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_beginning(self, *_: object) -> None:
        self._steps_begun += 1

    def _note_end(self, *_: object) -> None:
        self._steps_ended += 1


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


def _is_small_buffer(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.nbytes < BULK_BYTES and tensor.is_contiguous()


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


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
