"""Ends a wait for one of Gloo's sends or receives, from another thread.

When a connection ends, Gloo fails all of them but those whose message is under way. torch can abort
these, but only in C++, so this calls the method by its symbol.
"""

import ctypes
from typing import Any

_CLASSES = ("4c10d16ProcessGroupGloo8RecvWork", "4c10d16ProcessGroupGloo8SendWork")
# An object points this far into its class's table of virtual methods.
_TABLE_HEADER_BYTES = 16


def abort(works: list[Any]) -> None:
    """Their `wait` then returns False. A work whose C++ class is not proved is left alone."""
    import torch

    library = ctypes.CDLL(torch._C.__file__)
    for work in works:
        # pybind11 keeps the C++ object's address right behind Python's header.
        native = _word_at(id(work) + object.__basicsize__)
        for name in _CLASSES:
            table = getattr(library, f"_ZTVN{name}E", 0)
            if _word_at(native) - _TABLE_HEADER_BYTES == ctypes.cast(table, ctypes.c_void_p).value:
                library[f"_ZN{name}5abortEv"](ctypes.c_void_p(native))


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value
