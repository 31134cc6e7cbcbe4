"""Gives all ranks the values of one. Large arrays are broadcast, and the rest is one message."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from shoal._elastic.group import Group
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed, owner


class _Outline(msgspec.Struct):
    objects: dict[str, bytes]
    header: bytes
    small_data: bytearray
    step: int
    # The large arrays that will be broadcast.
    sent: list[str]
    # Those that go from GPU to GPU. Such a request does not match one for host memory.
    by_gpu: list[str]
    has_common_bulk: bool


class Shared(NamedTuple):
    packed: Packed
    step: int
    # The attributes that may differ from this rank's.
    changed: set[str]
    # Whether the root knew that all ranks had its large arrays already.
    has_common_bulk: bool


def share(
    group: Group,
    own: Packed,
    root: int,
    step: int = 0,
    is_sent: Callable[[str], bool] = lambda _: True,
    overwrites: bool = True,
    has_common_bulk: bool = False,
) -> Shared:
    """The root's `own` and `step`. It chooses by `is_sent` the large arrays that others lack.

    If it `overwrites`, those are received where this rank's own lie, provided that they fit.
    """
    layout, is_root = own.layout(), group.rank() == root
    own_data = own.small_data(layout)

    def is_by_gpu(name: str) -> bool:
        return own.arrays.is_on_gpu(own.tensors[name]) and not group.settings().gpu_through_host

    def describe() -> bytes:
        sent = [name for name in layout.bulk if not has_common_bulk and is_sent(name)]
        which = sent, list(filter(is_by_gpu, sent)), has_common_bulk
        outline = _Outline(own.objects, layout.header(), own_data, step, *which)
        return msgspec.msgpack.encode(outline)

    message = group.share_bytes(describe if is_root else None, root, "elastic state")
    roots = msgspec.msgpack.decode(message, type=_Outline)
    is_alike = (roots.objects, roots.small_data) == (own.objects, own_data)
    if is_alike and not roots.sent and roots.header == layout.header():
        return Shared(own, roots.step, set(), roots.has_common_bulk)
    theirs, sent, by_gpu = Layout.parse(roots.header), set(roots.sent), set(roots.by_gpu)
    bulk: dict[str, Any] = {}
    # An attribute with a large array that only the root has, and does not send, stays as it is.
    lacking = set()
    for name, (code, shape, start, end) in theirs.bulk.items():
        fits = name in layout.bulk and layout.bulk[name][:2] == (code, shape)
        if fits and (
            is_root or name not in sent or (overwrites and is_by_gpu(name) == (name in by_gpu))
        ):
            bulk[name] = own.tensors[name]
        elif name not in sent:
            lacking.add(owner(name))
        else:
            bulk[name] = own.arrays.blank(code, shape, end - start, name in by_gpu)
    group.broadcast_all({f"elastic state {name}": bulk[name] for name in sent}, root)
    if is_root:
        return Shared(own, step, set(), has_common_bulk)
    small = theirs.views(memoryview(roots.small_data), own.arrays, theirs.bulk_bytes)
    changed = {name for name, each in roots.objects.items() if own.objects.get(name) != each}
    changed |= set(map(owner, sent))
    for name in small:
        if _bytes_of(name, theirs, roots.small_data) != _bytes_of(name, layout, own_data):
            changed.add(owner(name))
    packed = Packed(roots.objects, bulk | small, own.pieces, own.meshes, spare=set(bulk))
    return Shared(packed, roots.step, changed - lacking, roots.has_common_bulk)


def _bytes_of(name: str, layout: Layout, small_data: bytearray) -> tuple[object, ...] | None:
    if (entry := layout.entries.get(name)) is None:
        return None
    return *entry[:2], small_data[entry.start - layout.bulk_bytes : entry.end - layout.bulk_bytes]
