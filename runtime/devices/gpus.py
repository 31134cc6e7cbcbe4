"""Which GPU this rank uses."""

import ctypes

import torch

_own: torch.device | None = None


def count() -> int:
    return torch.cuda.device_count()


def note_use(device: torch.device) -> None:
    """The first GPU on which Shoal sees a tensor is the rank's own."""
    global _own
    _own = _own or device


def own() -> torch.device:
    """The current device is GPU 0 on each new thread, and in a script that has not set it."""
    return _own or torch.device("cuda", torch.cuda.current_device())


def place_for(device_type: str) -> torch.device:
    """For a tensor that lay on such a device. A snapshot may be resumed where there is no GPU."""
    if device_type != "cuda":
        return torch.device(device_type)
    return own() if torch.cuda.is_available() else torch.device("cpu")


def make_current(device: torch.device) -> None:
    """A thread calls this first, or CUDA and NCCL would take memory for a context on GPU 0.

    torch's own operations and events need none of this, since they switch to their device.
    """
    torch.cuda.set_device(device)


def generator() -> torch.Generator | None:
    """The default one of the rank's GPU, if the script has used any."""
    return torch.cuda.default_generators[own().index] if torch.cuda.is_initialized() else None


def nccl_library() -> ctypes.CDLL:
    """The loader knows it by name, since torch has loaded it. Raises OSError if there is none."""
    return ctypes.CDLL("librccl.so.1" if torch.version.hip else "libnccl.so.2")


def nccl_version() -> int:
    """As one number, or 0 if torch lacks NCCL or sees no GPU."""
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available() and count()):
        return 0
    major, minor, patch, *_ = torch.cuda.nccl.version()
    return int(major * 10_000 + minor * 100 + patch)
