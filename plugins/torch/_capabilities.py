"""What this installation can do, by the names that scripts ask for."""

import importlib.util

import torch

from shoal._collectives import session
from shoal.runtime.devices import gpus

__all__ = [
    "ccl_built",
    "cuda_built",
    "ddl_built",
    "gloo_built",
    "gloo_enabled",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rocm_built",
    "unified_mpi_window_model_supported",
]


def mpi_built() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def mpi_enabled() -> bool:
    """Whether MPI moves this job's host tensors."""
    return session.settings().engine == "mpi"


def gloo_built() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_gloo_available()


def gloo_enabled() -> bool:
    return gloo_built() and not mpi_enabled()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def ccl_built() -> bool:
    """Shoal has no engine for Intel's oneCCL."""
    return False


def ddl_built() -> bool:
    """Nor for IBM's DDL."""
    return False


def nccl_built() -> int:
    """NCCL's version as one number, or 0 if torch lacks it or sees no GPU."""
    return gpus.nccl_version()


def mpi_threads_supported() -> bool:
    """Scripts ask this before they communicate from several threads, which they may."""
    return True


def unified_mpi_window_model_supported() -> bool:
    """A window's tensor is the memory that peers read."""
    return True
