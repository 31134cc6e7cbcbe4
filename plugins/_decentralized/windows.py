"""One-sided operations. They complete whatever their target is doing, even if it is stopped.

Each `_nonblocking` form returns a handle for `win_wait`, and the tensor must not be changed or
resized until then.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._decentralized import topology
from shoal._decentralized.homes import Home
from shoal._decentralized.transfer import Transfer
from shoal._decentralized.weights import Peers
from shoal._decentralized.window import Window

logger = logging.getLogger("shoal")

by_name: dict[str, Window] = {}
_transfers: dict[int, Transfer] = {}
_handles = itertools.count(1)
# Of windows that went without a word to the other ranks, which may still read them.
_retired: list[Home] = []
_with_p = False


def win_create(tensor: Any, name: str, zero_init: bool = False) -> bool:
    """Makes the tensor itself a window. Every rank must call it. False if the name is taken.

    Each in-neighbour gets a buffer here, which starts as a copy of this tensor, or as zeros.
    """
    session.rank()  # Raises before init().
    if name in by_name:
        return False
    window = Window(name, tensor, zero_init)
    if not session.is_late():  # If it is, elastic.run opens the window.
        window.open()
        _retired.clear()
    by_name[name] = window
    if _publish_all not in session.before_barrier:  # The call would slow other jobs' barriers.
        session.before_barrier.append(_publish_all)
    return True


def win_free(name: str | None = None) -> bool:
    """Frees one window, or all. Every rank must call it. The tensor stays as it is."""
    free(list(by_name.values()) if name is None else [_find(name, KeyError)])
    return True


def get_current_created_window_names() -> list[str]:
    return sorted(by_name)


def win_put(
    tensor: Any,
    name: str,
    self_weight: float | None = None,
    dst_weights: Peers | None = None,
    require_mutex: bool = False,
) -> bool:
    """Writes weight * tensor into this rank's buffer at each destination, and returns on arrival.

    The default is every out-neighbour, with weight 1. Afterwards the tensor is multiplied by
    `self_weight`, in place.
    """
    window = _find(name)
    is_plain = self_weight is None and dst_weights is None and not (require_mutex or _with_p)
    if not (is_plain and window.put_quickly(tensor)):
        window.send(tensor, False, self_weight, dst_weights, require_mutex, _with_p, True).wait()
    return True


def win_put_nonblocking(
    tensor: Any,
    name: str,
    self_weight: float | None = None,
    dst_weights: Peers | None = None,
    require_mutex: bool = False,
) -> int:
    window = _find(name)
    return _handle(
        window.send(tensor, False, self_weight, dst_weights, require_mutex, _with_p, False)
    )


def win_accumulate(
    tensor: Any,
    name: str,
    self_weight: float | None = None,
    dst_weights: Peers | None = None,
    require_mutex: bool = False,
) -> bool:
    """As `win_put`, but adds to the buffers, and leaves their versions alone."""
    _find(name).send(tensor, True, self_weight, dst_weights, require_mutex, _with_p, True).wait()
    return True


def win_accumulate_nonblocking(
    tensor: Any,
    name: str,
    self_weight: float | None = None,
    dst_weights: Peers | None = None,
    require_mutex: bool = False,
) -> int:
    window = _find(name)
    return _handle(
        window.send(tensor, True, self_weight, dst_weights, require_mutex, _with_p, False)
    )


def win_get(name: str, src_weights: Peers | None = None, require_mutex: bool = False) -> bool:
    """Reads weight * each source's tensor into its buffer here. By default all, with weight 1."""
    _find(name).get(src_weights, require_mutex, True).wait()
    return True


def win_get_nonblocking(
    name: str, src_weights: Peers | None = None, require_mutex: bool = False
) -> int:
    return _handle(_find(name).get(src_weights, require_mutex, False))


def win_update(
    name: str,
    self_weight: float | None = None,
    neighbor_weights: Mapping[int, float] | None = None,
    reset: bool = False,
    clone: bool = False,
    require_mutex: bool = False,
) -> Any:
    """Sets the window's tensor to a weighted sum of itself and its buffers, and returns it.

    The default weights are the topology's. `clone` returns a new tensor instead, and `reset` then
    zeroes the buffers that were used.
    """
    window = _find(name, KeyError)
    return window.update(self_weight, neighbor_weights, reset, clone, require_mutex, _with_p)


def win_update_then_collect(name: str, require_mutex: bool = True) -> Any:
    """Adds the buffers to the window's tensor, and zeroes them."""
    return _find(name, KeyError).collect(require_mutex, _with_p)


def win_poll(handle: int) -> bool:
    """Whether `win_wait` would return at once."""
    if handle not in _transfers:
        raise ValueError(f"window handle {handle} is unknown, or has been waited for already")
    return _transfers[handle].poll()


def win_wait(handle: int) -> bool:
    """Waits and uses the handle up. For an unknown one it logs a warning and returns False."""
    if handle not in _transfers:
        logger.warning("shoal: window handle %s is unknown, or has been waited for already", handle)
        return False
    _transfers[handle].settle()
    _transfers.pop(handle).wait()
    return True


def get_win_version(name: str) -> dict[int, int]:
    """How many puts and gets have filled each in-neighbour's buffer since the last update."""
    site = _find(name).site
    return {peer: site.own.ledger.version(peer) for peer in site.sources}


def win_mutex(
    name: str, for_self: bool = False, ranks: Sequence[int] | None = None
) -> contextlib.AbstractContextManager[None]:
    """Holds this rank's mutex at each of `ranks`, by default the out-neighbours.

    With `for_self`, it holds theirs here, by default the in-neighbours'.
    """
    return _find(name).mutex(for_self, ranks)


@contextlib.contextmanager
def win_lock(name: str) -> Iterator[None]:
    """Only checks the name: no access to a window needs an epoch."""
    _find(name)
    yield


def turn_on_win_ops_with_associated_p() -> None:
    """From now on put, accumulate and update treat each window's number p as they do its tensor."""
    global _with_p
    _with_p = True


def turn_off_win_ops_with_associated_p() -> None:
    global _with_p
    _with_p = False


def win_associated_p(name: str) -> float:
    return _find(name).p


def free(windows: list[Window]) -> None:
    for window in windows:
        window.settle()
    if is_collective := any(window.last_site for window in windows):
        allgather_object(None, "win_free")
    for window in windows:
        drop(window)
    if is_collective:
        _retired.clear()


def drop(window: Window) -> None:
    """Frees this rank's side without waiting for the others."""
    if by_name.get(window.name) is window:
        del by_name[window.name]
        if site := window.last_site:
            _retired.append(site.home)
            site.own.memory.discard()


def forget_transfers() -> None:
    """Call this in a new generation, where the old handles mean nothing."""
    _transfers.clear()
    _retired.clear()


def _find(name: str, error: type[Exception] = ValueError) -> Window:
    if (window := by_name.get(name)) is None:
        session.rank()
        raise error(f"there is no window named {name!r}; call win_create first")
    return window


def _handle(transfer: Transfer) -> int:
    _transfers[handle := next(_handles)] = transfer
    return handle


def _publish_all() -> None:
    for window in list(by_name.values()):
        window.publish()


def _leave_standing() -> None:
    """Slower ranks may go on using this one's side."""
    _retired.extend(window.last_site.home for window in by_name.values() if window.last_site)
    by_name.clear()
    if failure := next((each.failure for each in _transfers.values() if each.failure), None):
        logger.error("shoal: a window transfer failed, and win_wait was never called: %s", failure)
    _transfers.clear()


topology.is_fixed = lambda: bool(by_name)
session.after_shutdown.append(_leave_standing)
