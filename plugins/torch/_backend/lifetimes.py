"""Keeps a `Work` alive while only torch's C++ code refers to it.

That code holds the object's C++ half alone. Once the Python half is gone, its `wait` falls back to
the base class's, which never returns.
"""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer

# From 2.7, torch itself keeps what a group's methods return to C++.
_DROPS_RESULTS = torch.__version__.startswith("2.6.")
_adopted: set[Any] = set()
_by_reducer: weakref.WeakKeyDictionary[Reducer, dist.Work] = weakref.WeakKeyDictionary()


def adopt(work: dist.Work) -> bool:
    """For a finalizer: revives the object if torch still needs it, and says so."""
    if is_needed := _DROPS_RESULTS and _is_held_in_cpp(work):
        _adopted.add(work)
    return is_needed


def released() -> Iterator[Any]:
    """Lets go of the adopted objects that torch is done with. No finalizer runs a second time."""
    for work in list(_adopted):
        if not _is_held_in_cpp(work):
            _adopted.discard(work)
            yield work


def _is_held_in_cpp(work: dist.Work) -> bool:
    """Nothing exposes the count, so this relies on layouts, which is safe for a past release."""
    # pybind11 puts its pointer after the object's head, and c10 its count after the vtable's.
    address = ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value > 1


@functools.cache
def keep_what_reducers_are_given() -> None:
    """In `DistributedDataParallel.join`, every release drops the work that counts the ranks."""
    reducer_class: Any = Reducer
    give = reducer_class._set_forward_pass_work_handle

    def keep_and_give(reducer: Reducer, work: dist.Work, *arguments: object) -> None:
        if type(work) is not dist.Work:
            _by_reducer[reducer] = work
        give(reducer, work, *arguments)

    reducer_class._set_forward_pass_work_handle = keep_and_give
