"""A state whose attributes Shoal saves, restores and shares by itself."""

from typing import TYPE_CHECKING, Any

import msgspec
import torch

from shoal._common import objects, session
from shoal.runtime.errors import MismatchError, StateError
from shoal.torch._state import broadcast_all
from shoal.torch.elastic._base import State
from shoal.torch.elastic._journal import Journal
from shoal.torch.elastic._packing import Layout, Packed

# Up to this size, a new state saves itself. Above it, a copy in every rank costs too much.
_SAVED_AT_ONCE = 64 << 20


class _Outline(msgspec.Struct):
    """All of a state but its bulk."""

    objects: dict[str, bytes]
    header: bytes
    small_data: bytearray


class ObjectState(State):
    """Each keyword becomes an attribute that commits keep a deep copy of. Later ones are not kept.

    Inside `elastic.run`, `save` and `sync` are collective. Outside it, `save` makes a copy in this
    process alone.
    """

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self._tracked = list(kwargs)
        self._journal = Journal()
        self._private: Packed | None = None
        self._fetched = self._is_current = self._has_common_bulk = False
        for name, value in kwargs.items():
            if hasattr(State, name) or name in vars(self):
                raise ValueError(f"{name!r} cannot be part of a state, which uses that name itself")
            setattr(self, name, value)
        packed = self._pack()
        if sum(tensor.nbytes for tensor in packed.tensors.values()) <= _SAVED_AT_ONCE:
            self._keep_privately(packed)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        if self._pacer:
            self._journal.write(self._pack())
            self._private = None
        else:
            self._keep_privately(self._pack())

    def restore(self) -> None:
        if not (self._private or self._journal.name[1]):
            raise StateError("there is nothing to restore yet; call commit() first")
        self._load(self._private or self._journal.read())

    def sync(self) -> None:
        """Gives every rank the live state of rank 0."""
        own = self._pack()
        layout, is_root = Layout.of(own.tensors), session.rank() == 0
        outline = _Outline(own.objects, layout.header(), own.small_data(layout))
        message = objects.share_bytes(
            (lambda: msgspec.msgpack.encode((outline, self._has_common_bulk))) if is_root else None,
            root_rank=0,
            name="elastic state",
        )
        roots, has_common_bulk = msgspec.msgpack.decode(message, type=tuple[_Outline, bool])
        root_layout = Layout.parse(roots.header)
        bulk = {
            name: own.tensors[name]
            if layout.entries.get(name) == entry
            else torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            for name, entry in root_layout.bulk.items()
        }
        if not has_common_bulk:
            broadcast_all({f"elastic state {name}": tensor for name, tensor in bulk.items()}, 0)
        if not is_root and (roots != outline or not has_common_bulk):
            small = root_layout.views(memoryview(roots.small_data), root_layout.bulk_bytes)
            self._load(Packed(roots.objects, bulk | small))
        if not has_common_bulk:
            self.save()

    def _capture(self, name: str) -> object:
        return getattr(self, name)

    def _install(self, name: str, packed: Packed) -> None:
        setattr(self, name, packed.value(name, borrow=False))

    def _pack(self) -> Packed:
        packed = Packed()
        for name in self._tracked:
            packed.add(name, self._capture(name))
        return packed

    def _keep_privately(self, packed: Packed) -> None:
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in packed.tensors.items()}
        self._private = Packed(packed.objects, copies)

    def _load(self, packed: Packed) -> None:
        if packed.objects.keys() != set(self._tracked):
            raise MismatchError(
                f"the saved state has {sorted(packed.objects)}, this one {sorted(self._tracked)}"
            )
        for name in self._tracked:
            try:
                self._install(name, packed)
            except (RuntimeError, ValueError, KeyError) as error:
                raise MismatchError(f"the saved {name!r} does not fit this one: {error}") from error

    def _progress_mark(self) -> int:
        return self._journal.mark

    def _fetch(self, is_ahead: bool) -> None:
        written = self._journal.name
        self._fetched = self._journal.fetch(is_ahead)
        self._is_current = written == self._journal.name
        if self._fetched:
            self._private = None

    def _resume(self, is_survivor: bool, has_faulted: bool) -> None:
        if self._fetched and not is_survivor:
            self._load(self._journal.read())
        elif self._fetched and (has_faulted or not self._is_current):
            self.restore()
        # All ranks now hold the commit's bulk, unless a callback changes it.
        may_change = self._reset_callbacks or type(self).reset is not State.reset
        before = self._bulk_versions() if may_change else None
        if is_survivor:
            self.on_reset()
        self._has_common_bulk = self._fetched and (
            not may_change or before == self._bulk_versions()
        )
        try:
            self.sync()
        finally:
            self._has_common_bulk = False

    def _bulk_versions(self) -> list[object]:
        """A tensor over a NumPy array has no counter that lasts, and so always seems changed."""
        tensors = self._pack().tensors
        return [
            (tensor.data_ptr(), tensor._version)
            if tensor.untyped_storage().resizable()
            else object()
            for tensor in map(tensors.__getitem__, Layout.of(tensors).bulk)
        ]
