"""Gives ranks the state that they lack: at once within a replica, and behind training between."""

import pickle
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from shoal._collectives import handles, session
from shoal._collectives.background import Job, Task
from shoal._collectives.codecs import Floats
from shoal._collectives.islands import Islands
from shoal._collectives.objects import broadcast_object
from shoal._collectives.p2p import Message
from shoal._collectives.process_sets import ProcessSet
from shoal.torch._diloco.fragment import Fragment, Outcome
from shoal.torch._tensors import collectives

# One piece is sent at a time, so that rounds get their turn on the link.
_PIECE = 1 << 20
_DIGEST_SAMPLES = 1024
_NAME = "DiLoCo's shared weights"


def tensors_of(models: Sequence[nn.Module]) -> dict[str, Tensor]:
    """Parameters and buffers."""
    return {
        f"{number}.{name}": each
        for number, model in enumerate(models)
        for name, each in (*model.named_parameters(), *model.named_buffers())
    }


def install(values: Mapping[str, Tensor], models: Sequence[nn.Module]) -> None:
    own = tensors_of(models)
    for name, value in values.items():
        if name in own and own[name].shape == value.shape:  # Any other is a cache.
            own[name].detach().copy_(value)


def sampled_digest(tensor: Tensor) -> int:
    """Enough to tell another seed or checkpoint, and quick for a large frozen model."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: max(1, len(flat) // _DIGEST_SAMPLES)].cpu().contiguous()
    return zlib.crc32(sample.view(torch.uint8).numpy().data)


def broadcast_tree(tree: Any, root: int, among: ProcessSet) -> Any:
    """The root's nested values, with host copies of its tensors."""
    if session.rank() == root:
        tree = tree_map_only(Tensor, lambda each: each.detach().cpu().contiguous(), tree)
        broadcast_object(tree_map_only(Tensor, lambda t: t.to("meta"), tree), root, _NAME, among)
    else:
        outline = broadcast_object(None, root, _NAME, among)
        tree = tree_map_only(Tensor, lambda each: torch.empty_like(each, device="cpu"), outline)
    tensors = {f"{_NAME} {n}": t for n, t in enumerate(tree_leaves(tree)) if torch.is_tensor(t)}
    handles.run_all(tensors, lambda t, name: collectives.broadcast_async_(t, root, name, among))
    return tree


def donate(
    islands: Islands, to: Sequence[int], fragments: Sequence[Fragment], more: Mapping[str, Tensor]
) -> None:
    """It sends copies, since training goes on."""
    arrays = [each.copy() for f in fragments for each in (f.shared, f.momentum)]
    pickled = pickle.dumps({name: each.detach().cpu() for name, each in more.items()})

    def send() -> Job[None]:
        for data in (*_pieces(arrays), pickled):
            message = Message(data, dict.fromkeys(to, 1.0))
            yield islands.pass_on(f"{_NAME} for rank {to[0]}", [message], [], bytearray())

    Task(send(), is_owed=True)


class Arrival:
    """The other end of `donate`. It keeps the rounds that end meanwhile."""

    def __init__(
        self, islands: Islands, donor: int, fragments: Sequence[Fragment], versions: Sequence[int]
    ) -> None:
        self._states = [
            (each, np.empty(each.count, np.float32), np.empty(each.count, np.float32), version)
            for each, version in zip(fragments, versions, strict=True)
        ]
        self.missed: list[tuple[Fragment, Outcome]] = []
        self.task = Task(self._receive(islands, donor), is_owed=True)

    def absorb(self) -> dict[str, Tensor]:
        """Waits, and brings the shared weights up to date. Returns what else has come."""
        (more,) = self.task.wait()
        while self._states:
            fragment, shared, momentum, version = self._states.pop()
            fragment.adopt(shared, momentum, version)
        while self.missed:
            fragment, outcome = self.missed.pop(0)
            fragment.step_shared(outcome)
        return more

    def _receive(self, islands: Islands, donor: int) -> Job[dict[str, Tensor]]:
        name = f"{_NAME} for rank {islands.own[0]}"
        for piece in _pieces([each for _, *arrays, _ in self._states for each in arrays]):
            yield islands.pass_on(name, [], [donor], piece)
        more: dict[str, Tensor] = pickle.loads((yield islands.pass_on(name, [], [donor], None)))
        return more


def _pieces(arrays: Sequence[Floats]) -> list[Floats]:
    return [each[at : at + _PIECE] for each in arrays for at in range(0, len(each), _PIECE)]
