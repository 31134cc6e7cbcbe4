"""Stops glibc from giving a step's gradients back to the kernel, only to fault them in again.

A step frees them all at once, and mapping them anew takes longer than reducing them.
"""

import ctypes
import functools
import os

# glibc's numbers for the settings, the most that it allows for the last, and its variables.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LARGEST_BLOCK = 32 << 20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")
_KEPT_BYTES = 1 << 30


@functools.cache
def keep_freed_memory(on_all_threads: bool = False) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and os.environ.keys().isdisjoint(_VARIABLES):
        mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
        mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
        if on_all_threads:  # Their heaps have this size, and are unmapped when they fall empty.
            mallopt(_TOP_PAD, 2 * _LARGEST_BLOCK)
