"""Tells whether a module or an optimizer has changed since a step ended, for bookmarks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._elastic.bookmarks import Unmarkable
from shoal._elastic.layout import BULK_BYTES

# A write through `.data`, as when averaged weights are swapped in, leaves the version as it is. So
# a few elements of so many of a module's parameters are noted too.
_PROBED_PARAMETERS, _PROBED_ELEMENTS = 16, 8


class _ModuleMark(NamedTuple):
    versions: list[int]
    probes: list[Tensor]
    buffers: list[Tensor]


class _OptimizerMark(NamedTuple):
    options: list[dict[str, Any]]
    steps_begun: int
    steps_ended: int


class ModuleWatch:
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

    def is_at(self, mark: _ModuleMark, is_script_paused: bool) -> bool:
        for device in {each.device for each in self._fixed if each.is_cuda}:
            torch.cuda.synchronize(device)
        return (
            _addresses(self._module.state_dict()) == self._addresses
            and all(map(_same_bits, _concatenated(self._probes), mark.probes))
            and [each._version for each in self._fixed] == mark.versions
        )

    def capture_at(self, mark: _ModuleMark) -> dict[str, Any]:
        entries = self._module.state_dict()
        for views, concatenated in zip(self._buffers, mark.buffers, strict=True):
            copies = concatenated.split([len(each) for each in views.values()])
            for name, copy in zip(views, copies, strict=True):
                entries[name] = copy.view(entries[name].shape)
        return entries

    def close(self) -> None:
        pass


class OptimizerWatch:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._steps_begun = self._steps_ended = 0
        self._hooks = (
            optimizer.register_step_pre_hook(self._note_beginning),
            optimizer.register_step_post_hook(self._note_end),
        )

    def mark(self) -> _OptimizerMark:
        options = [_options_of(group) for group in self._optimizer.param_groups]
        return _OptimizerMark(options, self._steps_begun, self._steps_ended)

    def is_at(self, mark: _OptimizerMark, is_script_paused: bool) -> bool:
        return (
            len(self._optimizer.param_groups) == len(mark.options)
            and self._steps_ended == mark.steps_ended
            # An operation that is under way has not changed its tensor's version yet.
            and (is_script_paused or self._steps_begun == mark.steps_begun)
        )

    def capture_at(self, mark: _OptimizerMark) -> dict[str, Any]:
        captured = self._optimizer.state_dict()
        groups = zip(captured["param_groups"], mark.options, strict=True)
        return captured | {"param_groups": [now | then for now, then in groups]}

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
