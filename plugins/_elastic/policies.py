"""The four kinds of commit, each with its way to save, restore and resume."""

import msgspec
import numpy as np

from shoal._elastic import termination, votes
from shoal._elastic.commits import Journal
from shoal._elastic.layout import Layout
from shoal._elastic.packing import Packed
from shoal._elastic.parts import PartWriter
from shoal._elastic.resume import Plan, Source, Standing
from shoal._elastic.state import State
from shoal._elastic.values import Values
from shoal._tables import keeping
from shoal.runtime.base.errors import StateError

_OPTIONS, _STEP = "(optimizer options)", "(step)"


class _Outline(msgspec.Struct):
    """All of a state but its bulk."""

    objects: dict[str, bytes]
    header: bytes
    small_data: bytearray
    step: int


class Policy:
    """It calls the state's public methods, and not its own, since a subclass may extend those."""

    # Whether ranks must all roll back to the same commit.
    _is_shared = False

    def __init__(self, state: State, values: Values, journal: Journal) -> None:
        self._state, self._values, self._journal = state, values, journal
        self._group = journal.group

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        if not (self._journal.private or self._journal.name[1]):
            raise StateError("there is nothing to restore yet; call commit() first")
        self._values.install(self._journal.private or self._read_commit())

    def sync(self) -> None:
        own = self._values.pack()
        theirs, has_common_bulk = self._share(own, 0, self._state._has_common_bulk)
        if theirs is not own:
            self._values.install(theirs)
        if keeping.users:
            keeping.publish()
        if not has_common_bulk or own.pieces or keeping.users:  # Shards need new copies.
            self._state.save()

    def _read_commit(self) -> Packed:
        packed = self._journal.read(self._is_shared)
        self._state._finished_steps = self._journal.step
        if packed.fill:
            packed.meshes = self._values.pack().meshes
        return packed

    def _share(self, own: Packed, root: int, has_common_bulk: bool) -> tuple[Packed, bool]:
        """The root's, which is `own` if that is the same, and the root's `has_common_bulk`.

        Large arrays are received where this rank's lie, if they fit.
        """
        group, layout, is_root = self._group, own.layout(), self._group.rank() == root
        step = self._state._finished_steps
        outline = _Outline(own.objects, layout.header(), own.small_data(layout), step)
        describe = (lambda: msgspec.msgpack.encode((outline, has_common_bulk))) if is_root else None
        message = group.share_bytes(describe, root, "elastic state")
        roots, has_common_bulk = msgspec.msgpack.decode(message, type=tuple[_Outline, bool])
        root_layout, self._state._finished_steps = Layout.parse(roots.header), roots.step
        bulk = {
            name: own.tensors[name]
            if layout.entries.get(name) == entry
            else own.arrays.view(np.empty(entry.end - entry.start, np.uint8).data, *entry[:2])
            for name, entry in root_layout.bulk.items()
        }
        if not has_common_bulk:
            group.broadcast_all({f"elastic state {n}": each for n, each in bulk.items()}, root)
        if is_root or (roots == outline and has_common_bulk):
            return own, has_common_bulk
        small = root_layout.views(memoryview(roots.small_data), own.arrays, root_layout.bulk_bytes)
        return Packed(roots.objects, bulk | small, own.pieces, own.meshes), has_common_bulk


class Local(Policy):
    """Outside `elastic.run`, a commit is a copy in this process."""

    def save(self) -> None:
        self._journal.private = self._values.pack().copy()


class Replicated(Policy):
    """All ranks hold the same, so a node's ranks each copy a share of it."""

    _is_shared = True

    def new_pacer(self) -> votes.Pacer:
        return votes.Pacer()

    def save(self) -> None:
        counts = [self._journal.name[1], self._state._finished_steps]
        if highest := self._group.highest(counts, "elastic roll call"):
            sequence, self._state._finished_steps = highest
            self._write(sequence + 1, self._state._finished_steps)

    def resume(self, plan: Plan, own: Standing) -> None:
        state = self._state
        if self._group.rank() in plan.loading and own.is_survivor:
            state.restore()
        elif self._group.rank() in plan.loading:
            self._values.install(self._read_commit())
        # All ranks now hold the commit's bulk, unless a callback changes it.
        may_change = state._reset_callbacks or type(state).reset is not State.reset
        before = self._bulk_versions() if may_change else None
        if own.is_survivor:
            state.on_reset()
        is_unchanged = not may_change or before == self._bulk_versions()
        state._has_common_bulk = plan.source is Source.COMMIT and is_unchanged
        try:
            state.sync()
        finally:
            state._has_common_bulk = False

    def _write(self, sequence: int, step: int) -> None:
        self._journal.write(self._values.pack(), sequence, step)

    def _bulk_versions(self) -> list[object]:
        packed = self._values.pack()
        return [packed.arrays.version(packed.tensors[name]) for name in packed.layout().bulk]


class Sharded(Replicated):
    """Each rank, or for tables each node, also has a part of its own, which another node copies."""

    def new_pacer(self) -> votes.Pacer:
        return _pacer_for_shards()

    def _write(self, sequence: int, step: int) -> None:
        if has_tables := bool(keeping.users):
            keeping.quiesce()
        packed, parts = self._values.pack(), None
        if packed.pieces or has_tables:
            is_last = self._state._is_finishing or termination.is_requested
            must_save = is_last and bool(self._group.settings().state_dir)
            parts = PartWriter(self._group, packed, has_tables, must_save)
        self._journal.write(packed, sequence, step, parts)


class PerRank(Replicated):
    """Each rank has a model of its own, and commits wait for nobody.

    Only the common part rolls back. A node's commit has one rank's model, for when none survives.
    """

    _is_shared = False

    def new_pacer(self) -> votes.Pacer:
        if not self._values.are_in_step():
            return votes.FreePacer()
        return _pacer_for_shards() if self._values.is_sharded() else votes.Pacer()

    def save(self) -> None:
        journal = self._journal
        journal.common, journal.common_steps = self._pack_common().copy(), self._state._steps
        if self._group.is_first():
            packed, step = self._values.pack(), self._state._finished_steps
            parts = PartWriter(self._group, packed, False, False) if packed.pieces else None
            journal.write(packed, journal.name[1] + 1, step, parts, alone=True)

    def restore(self) -> None:
        if self._journal.common:
            self._install_common(self._journal.common)
        else:
            super().restore()

    def resume(self, plan: Plan, own: Standing) -> None:
        state, rank = self._state, self._group.rank()
        if plan.source is not Source.SURVIVORS:
            super().resume(plan, own)
            if not self._journal.common:
                state.save()
            return
        if rank in plan.loading:
            state.restore()
        if own.is_survivor:
            state.on_reset()
        if len(plan.keeping) < self._group.size():
            self._seat_newcomers(plan)
        common, _ = self._share(
            self._pack_common() if rank == plan.leader else Packed(), plan.leader, False
        )
        if rank != plan.leader:
            self._install_common(common)
        state._steps = plan.steps
        self._values.sync_unpacked()
        state.save()

    def _seat_newcomers(self, plan: Plan) -> None:
        """They get the leader's values, and then the survivors' mean of those that have one."""
        values, rank = self._values, self._group.rank()
        names = [name for name in values.names if name in values.per_rank()]
        leaders, _ = self._share(
            values.pack(names if rank == plan.leader else ()), plan.leader, False
        )
        if rank not in plan.keeping:
            values.install(leaders, names)
        packed = values.pack(name for name in names if values.options(name) is None)
        floating = [each for each in packed.tensors.values() if "F" in packed.arrays.code(each)]
        if rank in plan.keeping:
            floating = [packed.arrays.clone(each, to_host=False) for each in floating]
        for each in () if rank in plan.keeping else floating:
            each[...] = 0
        sums = {f"elastic mean {number}": each for number, each in enumerate(floating)}
        self._group.sum_all(sums, 1 / len(plan.keeping))

    def _common_names(self) -> list[str]:
        per_rank = self._values.per_rank()
        return [name for name in self._values.names if name not in per_rank]

    def _pack_common(self) -> Packed:
        packed = self._values.pack(self._common_names())
        packed.add(_OPTIONS, {name: self._values.options(name) for name in self._values.per_rank()})
        packed.add(_STEP, self._state._finished_steps)
        return packed

    def _install_common(self, packed: Packed) -> None:
        self._values.install(packed, self._common_names())
        self._state._finished_steps = packed.value(_STEP, borrow=False)
        for name, options in packed.value(_OPTIONS, borrow=False).items():
            if options is not None:
                self._values.set_options(name, options)


def _pacer_for_shards() -> votes.Pacer:
    may_lag = any(getattr(each, "_may_lag", False) for each in keeping.users)
    return votes.LoosePacer() if may_lag else votes.PromptPacer()
