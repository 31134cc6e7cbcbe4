"""Loads torch's shared libraries while other threads go on."""

import ctypes
import importlib.util
import os
from pathlib import Path

# In the order and scope that torch itself gives them.
_LIBRARIES = {"libtorch_global_deps.so": os.RTLD_GLOBAL, "libtorch.so": os.RTLD_LOCAL}


def load_torch_libraries() -> None:
    """`import torch` holds the GIL for this, which takes seconds on a slow disk or a busy machine.

    Whatever fails here is left to that import, which knows other ways and reports the error.
    """
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    # A foreign call releases the GIL, and ctypes.CDLL(path) does not.
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = ctypes.c_void_p
    for name, scope in _LIBRARIES.items():
        if not dlopen(os.fsencode(Path(spec.origin).parent / "lib" / name), os.RTLD_NOW | scope):
            return
