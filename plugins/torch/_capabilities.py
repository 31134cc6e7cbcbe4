"""What this installation can do, by the names that scripts ask for."""

import torch

__all__ = ["mpi_threads_supported", "nccl_built", "unified_mpi_window_model_supported"]


def nccl_built() -> int:
    """NCCL's version as one number, or 0 if torch lacks it or sees no GPU."""
    is_usable = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    if not is_usable or not torch.cuda.device_count():
        return 0
    major, minor, patch, *_ = torch.cuda.nccl.version()
    return int(major * 10_000 + minor * 100 + patch)


def mpi_threads_supported() -> bool:
    """Scripts ask this before they communicate from several threads, which they may."""
    return True


def unified_mpi_window_model_supported() -> bool:
    """A window's tensor is the memory that peers read."""
    return True
