"""Copies from a GPU to the host. They overlap other work only if the host's memory is pinned."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.runtime.devices import streams

# As many as a node has buffers for commits.
_MOST_PINNED = 3
# By address, the last used last. Each keeps its memory mapped, and says if pinning it worked.
_pinned: dict[int, tuple[Tensor, bool]] = {}


def to_pinned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns when the copy is done."""
    with torch.cuda.device(tensor.device):  # Pinning needs a context, which must not be GPU 0's.
        return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(tensor)


def start(pairs: Sequence[tuple[Tensor, Tensor]], memory: memoryview) -> streams.Mark:
    """Queues a copy to each target, which lies in `memory`, from its source on a GPU.

    They follow what the current stream has been given, and end at the mark.
    """
    device = pairs[0][1].device
    for target, source in pairs:
        if source.device != device:  # A model on several GPUs is rare.
            target.copy_(source)
    pairs = [pair for pair in pairs if pair[1].device == device]
    ready = streams.mark(device)
    with streams.aside(device, "commits"):
        _pin(torch.frombuffer(memory, dtype=torch.uint8), device)
        streams.follow(ready, device, (source for _, source in pairs))
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
        return streams.mark(device)


def _pin(memory: Tensor, device: torch.device) -> None:
    """That is slow, so it lasts. Where the system refuses, the copies make the host wait."""
    address, runtime = memory.data_ptr(), torch.cuda.cudart()
    if known := _pinned.pop(address, None):
        _pinned[address] = known
        return
    if len(_pinned) == _MOST_PINNED:
        oldest, was_pinned = _pinned.pop(next(iter(_pinned)))
        if was_pinned:
            runtime.cudaHostUnregister(oldest.data_ptr())
    is_pinned = int(runtime.cudaHostRegister(address, memory.nbytes, 0)) == 0
    _pinned[address] = memory, is_pinned
    if not is_pinned:
        # CUDA keeps the error until it is read, which torch does after its next kernel.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=device)
