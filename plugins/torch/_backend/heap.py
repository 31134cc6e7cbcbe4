"""Stops glibc from giving a step's gradients back to the kernel, only to fault them in again.

`zero_grad` frees them all at once, and mapping them anew takes longer than reducing them.
"""

import ctypes
import functools
import os

# glibc's numbers for the two settings, the most that it allows for the second, and its variables.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 32 << 20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
_KEPT_BYTES = 1 << 30


@functools.cache
def keep_freed_memory() -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and os.environ.keys().isdisjoint(_VARIABLES):
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
