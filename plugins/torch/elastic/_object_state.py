"""A state whose attributes Shoal saves, restores and shares by itself."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from shoal._collectives import objects, session
from shoal._tables import keeping
from shoal.runtime.base.errors import MismatchError, StateError
from shoal.runtime.protocol.stdio import Notice
from shoal.torch._state import broadcast_all
from shoal.torch.elastic import _decentralized as decentralized
from shoal.torch.elastic import _termination
from shoal.torch.elastic._base import State
from shoal.torch.elastic._journal import Journal
from shoal.torch.elastic._packing import Layout, Packed
from shoal.torch.elastic._rescue import Rescue
from shoal.torch.elastic._votes import FreePacer, LoosePacer, Pacer, PromptPacer, call_the_roll

# Up to this size, a new state saves itself. Above it, a copy in every rank costs too much.
_SAVED_AT_ONCE = 64 << 20
_OPTIONS, _STEP = "(optimizer options)", "(step)"
_TABLES_EMPTIED = (
    "a fault came before the first commit, so the tables start empty: "
    "any rows assigned before elastic.run are lost"
)


class _Outline(msgspec.Struct):
    """All of a state but its bulk."""

    objects: dict[str, bytes]
    header: bytes
    small_data: bytearray
    step: int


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
        self._own_names: set[str] = set()
        self._is_in_step = True
        # Of a decentralized state: its common part at the last commit, and the steps until then.
        self._common, self._committed_steps = Packed(), 0
        self._is_ahead = self._has_regrouped = False
        self._fetched = self._is_current = self._has_common_bulk = False
        for name, value in kwargs.items():
            if hasattr(State, name) or name in vars(self):
                raise ValueError(f"{name!r} cannot be part of a state, which uses that name itself")
            setattr(self, name, value)
        packed = self._pack()
        tensors = [*packed.tensors.values(), *(each.tensor for each in packed.pieces.values())]
        if sum(tensor.nbytes for tensor in tensors) <= _SAVED_AT_ONCE:
            self._keep_privately(packed)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def decentralize(self, *names: str, in_step: bool = True) -> None:
        """Makes these attributes each rank's own. A decentralized optimizer does so by itself.

        After a fault or resize, survivors keep theirs as they are, and a newcomer gets their mean.
        Give `in_step=False` if ranks may be at different steps, as with windows.
        """
        if unknown := sorted(set(names) - set(self._tracked)):
            raise ValueError(f"the state has no attribute {unknown[0]!r}")
        self._own_names, self._is_in_step = set(names), in_step

    def save(self) -> None:
        if not self._pacer:
            self._keep_privately(self._pack())
            return
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            if self._own():
                self._save_without_waiting()
            else:
                self._save_together()

    def restore(self) -> None:
        if self._common.objects and self._pacer:
            self._load_common(self._common)
            return
        if not (self._private or self._journal.name[1]):
            raise StateError("there is nothing to restore yet; call commit() first")
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._load(self._private or self._read_commit())

    def sync(self) -> None:
        """Gives every rank the live state of rank 0."""
        own = self._pack()
        layout, is_root = Layout.of(own.tensors), session.rank() == 0
        outline = _Outline(
            own.objects, layout.header(), own.small_data(layout), self._finished_steps
        )
        message = objects.share_bytes(
            (lambda: msgspec.msgpack.encode((outline, self._has_common_bulk))) if is_root else None,
            root_rank=0,
            name="elastic state",
        )
        roots, has_common_bulk = msgspec.msgpack.decode(message, type=tuple[_Outline, bool])
        root_layout, self._finished_steps = Layout.parse(roots.header), roots.step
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
            self._load(Packed(roots.objects, bulk | small, own.pieces, own.meshes))
        if keeping.users:
            keeping.publish()
        if not has_common_bulk or own.pieces or keeping.users:  # Shards need new copies.
            self.save()

    def _capture(self, name: str) -> object:
        return getattr(self, name)

    def _install(self, name: str, packed: Packed) -> None:
        setattr(self, name, packed.value(name, borrow=False))

    def _own(self) -> set[str]:
        """The attributes in which ranks differ."""
        return self._own_names

    def _are_in_step(self) -> bool:
        return self._is_in_step

    def _pack(self, names: Iterable[str] | None = None) -> Packed:
        packed = Packed()
        for name in self._tracked if names is None else names:
            packed.add(name, self._capture(name))
        return packed

    def _save_together(self) -> None:
        if not (highest := call_the_roll(self._journal.name[1], self._finished_steps)):
            return
        sequence, self._finished_steps = highest
        if keeping.users:
            keeping.quiesce()
        is_last = self._is_finishing or _termination.is_requested
        is_last &= bool(session.settings().state_dir)
        self._journal.write(self._pack(), sequence + 1, self._finished_steps, is_last=is_last)
        self._private = None

    def _new_rescue(self) -> Rescue | None:
        return Rescue(self) if session.place_in_node()[0] == 0 else None

    def _can_commit_alone(self) -> bool:
        """Whether one rank's commit holds all that `save` would keep."""
        return type(self).save is self._stock_save() and not self._is_sharded()

    def _stock_save(self) -> object:
        return ObjectState.save

    def _modules_and_optimizers(self) -> dict[str, object]:
        return {}

    def _commit_alone(self, packed: Packed, step: int, is_valid: Callable[[], bool]) -> None:
        # Nodes that do this at the same step give it the same name, and others do not.
        sequence = self._journal.name[1] + step - self._journal.step
        if self._journal.write(packed, sequence, step, alone=True, is_valid=is_valid):
            self._committed_at = time.monotonic()

    def _read_commit(self) -> Packed:
        packed = self._journal.read(must_be_shared=bool(self._pacer) and not self._own())
        self._finished_steps = self._journal.step
        if packed.fill:
            packed.meshes = self._pack().meshes
        return packed

    def _is_bound_to_ranks(self) -> bool:
        return "torch.distributed.tensor" in sys.modules and bool(self._pack().meshes)

    def _keep_privately(self, packed: Packed) -> None:
        self._private = packed.copy()

    def _load(self, packed: Packed) -> None:
        if packed.objects.keys() != set(self._tracked):
            raise MismatchError(
                f"the saved state has {sorted(packed.objects)}, this one {sorted(self._tracked)}"
            )
        self._install_all(self._tracked, packed)

    def _install_all(self, names: Iterable[str], packed: Packed) -> None:
        for name in names:
            try:
                self._install(name, packed)
            except (RuntimeError, ValueError, KeyError) as error:
                if session.has_aborted():  # Shards come from other ranks, and one of them is lost.
                    raise
                raise MismatchError(f"the saved {name!r} does not fit this one: {error}") from error

    def _progress_mark(self) -> int:
        return self._journal.mark

    def _new_pacer(self) -> Pacer:
        if self._own() and not self._are_in_step():
            return FreePacer()
        if any(getattr(each, "_may_lag", False) for each in keeping.users):
            return LoosePacer()
        return PromptPacer() if self._is_sharded() else Pacer()

    def _is_sharded(self) -> bool:
        return bool(keeping.users) or self._is_bound_to_ranks()

    def _must_regroup(self) -> bool:
        if not self._own() or not self._pacer:
            return super()._must_regroup()
        verdict = self._pacer.vote()
        return bool(verdict and verdict.regroup)

    def _fetch(self, is_ahead: bool, has_regrouped: bool) -> None:
        self._is_ahead, self._has_regrouped = is_ahead, has_regrouped
        if not self._own():
            self._fetch_commit(is_ahead)

    def _fetch_commit(self, is_ahead: bool) -> None:
        written = self._journal.name
        commit = self._journal.fetch(is_ahead)
        self._fetched = commit is not None
        self._is_current = written == self._journal.name and not (commit and commit.part_count)
        if self._fetched:
            self._private = None
        elif keeping.users and not is_ahead and self._has_regrouped and session.rank() == 0:
            session.commits().tell(Notice(_TABLES_EMPTIED))

    def _resume(self, is_survivor: bool, has_faulted: bool) -> None:
        if self._own():
            has_own = is_survivor or self._is_ahead
            if census := decentralized.take_census(has_own, self._committed_steps):
                self._resume_decentralized(census, has_own, is_survivor, has_faulted)
                return
            self._fetch_commit(is_ahead=False)
        if self._fetched and not is_survivor:
            self._load(self._read_commit())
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
        if self._own() and not self._common.objects:
            self.save()

    def _resume_decentralized(
        self, census: decentralized.Census, has_own: bool, is_survivor: bool, has_faulted: bool
    ) -> None:
        if is_survivor and has_faulted:
            self.restore()
        if is_survivor:
            self.on_reset()
        is_source = session.rank() == census.source
        if census.has_newcomers:
            own = [name for name in self._tracked if name in self._own()]
            packed = decentralized.share(self._pack(own) if is_source else None, census.source)
            if not has_own:
                self._install_all(own, packed)
            averaged = [n for n in own if decentralized.optimizer_options(getattr(self, n)) is None]
            tensors = self._pack(averaged).tensors.values()
            decentralized.give_mean_to_newcomers(tensors, has_own, census.survivors)
        common = decentralized.share(self._pack_common() if is_source else None, census.source)
        if not is_source:
            self._load_common(common)
        self._steps = census.steps
        self._journal.catch_up()
        self._sync_handlers()
        self.save()

    def _sync_handlers(self) -> None:
        pass

    def _save_without_waiting(self) -> None:
        """The node's commit has one rank's model, for when no rank survives."""
        self._common, self._committed_steps = self._pack_common().copy(), self._steps
        if session.place_in_node()[0] == 0:
            sequence = self._journal.name[1] + 1
            self._journal.write(self._pack(), sequence, self._finished_steps, alone=True)
            self._private = None

    def _pack_common(self) -> Packed:
        own = self._own()
        packed = self._pack(name for name in self._tracked if name not in own)
        options = {name: decentralized.optimizer_options(getattr(self, name)) for name in own}
        packed.add(_OPTIONS, options)
        packed.add(_STEP, self._finished_steps)
        return packed

    def _load_common(self, packed: Packed) -> None:
        self._install_all((name for name in self._tracked if name not in self._own()), packed)
        self._finished_steps = packed.value(_STEP, borrow=False)
        for name, groups in packed.value(_OPTIONS, borrow=False).items():
            if groups is not None:
                getattr(self, name).zero_grad()
                for group, options in zip(getattr(self, name).param_groups, groups, strict=True):
                    group.update(options)

    def _bulk_versions(self) -> list[object]:
        """A tensor over a NumPy array has no counter that lasts, and so always seems changed."""
        tensors = self._pack().tensors
        return [
            (tensor.data_ptr(), tensor._version)
            if tensor.untyped_storage().resizable()
            else object()
            for tensor in map(tensors.__getitem__, Layout.of(tensors).bulk)
        ]
