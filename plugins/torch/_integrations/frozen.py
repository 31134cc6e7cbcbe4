"""Keeps a large model's frozen weights out of commits, when only a small part of it is trained."""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shoal._collectives.objects import allgather_object
from shoal.runtime.base.errors import StateError

_SAMPLED_ELEMENTS = 64


class FrozenWeights:
    """Each worker loads them itself. `wrapper` must be a module that the script never saves."""

    def __init__(self, wrapper: nn.Module) -> None:
        self._frozen = [each for each in wrapper.parameters() if not each.requires_grad]
        parameters = wrapper.named_parameters(remove_duplicate=False)
        kept = {name for name, each in parameters if each.requires_grad}
        kept |= {name for name, _ in wrapper.named_buffers(remove_duplicate=False)}

        def leave_out(module: nn.Module, entries: dict[str, Any], *_: object) -> None:
            for name in entries.keys() - kept:
                del entries[name]

        def excuse(module: nn.Module, found: Any) -> None:
            found.missing_keys[:] = [name for name in found.missing_keys if name in kept]

        self._hooks = (
            wrapper.register_state_dict_post_hook(leave_out),
            wrapper.register_load_state_dict_post_hook(excuse),
        )
        self._own = self._job = self._digest()

    def state_dict(self) -> int:
        return self._job

    def load_state_dict(self, digest: int) -> None:
        self._job = digest

    def agree(self) -> None:
        """Collective. A script that draws some of them without a seed gives a newcomer others."""
        are_right = allgather_object(self._own == self._job, "frozen weights")
        if not any(are_right):
            raise StateError(
                "the model's frozen weights differ from those that it was trained with"
            )
        if not all(are_right):
            for each in self._frozen:
                dist.broadcast(each.detach(), are_right.index(True))
            self._own = self._job

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _digest(self) -> int:
        digest = 0
        for each in self._frozen:
            sample = each.detach().flatten()[:: each.numel() // _SAMPLED_ELEMENTS + 1]
            digest = zlib.crc32(sample.cpu().clone().view(torch.uint8).numpy().data, digest)
        return digest
