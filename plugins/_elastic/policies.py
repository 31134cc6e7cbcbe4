"""The kinds of commit, each with its way to save, restore and resume."""

import time
from typing import Any

from shoal._collectives import session
from shoal._elastic import own, roots, termination, votes
from shoal._elastic.packing import Packed, owner
from shoal._elastic.parts import PartWriter
from shoal._elastic.records import Records
from shoal._elastic.resume import Plan, Source, Standing
from shoal._elastic.sharing import share
from shoal._elastic.state import State
from shoal._elastic.values import RANKS, Values
from shoal._tables import keeping
from shoal.runtime.base.errors import StateError
from shoal.runtime.protocol.commits import Name, Newest

_OPTIONS, _STEP = "(optimizer options)", "(step)"
# The most time to spend on keeping the common part between commits.
_KEEPING_SHARE = 0.01


class Policy:
    """It calls the state's public methods, and not its own, since a subclass may extend those."""

    # Whether ranks must all roll back to the same commit.
    _is_shared = False

    def __init__(self, state: State, values: Values, records: Records) -> None:
        self._state, self._values, self._records = state, values, records
        self._journal, self._group = records.journal, records.journal.group

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        values, journal = self._values, self._journal
        if journal.private:
            values.install(journal.private, values.names)
        elif journal.name[1]:
            self._load_commit()
            self._restore_own_values()
        else:
            raise StateError("there is nothing to restore yet; call commit() first")

    def sync(self) -> None:
        state, values, group = self._state, self._values, self._group
        if state._has_common_values:
            self._records.roots.forget()
            return
        packed = values.pack(values.shared())
        shared = share(
            *(group, packed, 0, state._finished_steps),
            overwrites=values.are_written_in_place,
            has_common_bulk=state._has_common_bulk,
        )
        values.require_same_names(shared.packed)
        changed = [name for name in values.names if name in shared.changed]
        values.install(shared.packed, changed, is_sync=True)
        if not self._journal.name[1]:
            values.note_overwritten(changed)
        state._finished_steps = shared.step
        self._records.roots.forget()
        if keeping.users:
            keeping.publish()
        # Shards need new copies.
        if not shared.has_common_bulk or packed.pieces or keeping.users:
            state.save()

    def _load_commit(self) -> None:
        packed = self._journal.read(self._is_shared)
        self._state._finished_steps = self._journal.step
        if packed.fill:
            packed.meshes = self._values.pack().meshes
        self._values.require_same_names(packed)
        self._values.install(packed, self._values.shared())
        self._records.own.loaded = packed.objects.get(RANKS, b"")

    def _restore_own_values(self) -> None:
        """Not its generators, since a script may roll back just to draw other batches."""
        if seat := self._records.own.at(self._journal.name):
            own.install(self._values, seat, with_generators=False)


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
        state, group, check = self._state, self._group, self._records.replicas
        sequence = max(self._journal.name[1], self._journal.last_lagging)
        must_finish = not (state._may_lag and self._records.last_step.bookmark)
        counts = [sequence, state._finished_steps, check.is_due, state._has_joined, must_finish]
        if not (highest := group.highest(counts, "elastic roll call")):
            return
        sequence, state._finished_steps, is_check_due, has_joined, cannot_lag = highest
        name, step = (group.generation(), sequence + 1), state._finished_steps
        # A rank in `join()` misses the others' updates.
        checks = is_check_due and not has_joined and step and group.size() > 1
        if checks and (replicas := self._replicas()):
            check.run(group, replicas, step, self._journal.name)
        if checks or not step:  # First, since a commit may be whole though a fault ends this call.
            check.sound_commits.append(name)
        (self._write if cannot_lag else self._begin_lagging)(name, step)

    def resume(self, plan: Plan, standing: Standing) -> None:
        state, rank = self._state, self._group.rank()
        if rank in plan.rewinding:
            state._finished_steps = self._records.last_step.rewind(self._values).step
        if rank in plan.keeping:
            self._adopt_roots_values()
        if plan.source is Source.LIVE and len(plan.keeping) < self._group.size():
            self._catch_up(plan)
        elif rank in plan.loading:
            (state.restore if standing.is_survivor else self._load_commit)()
            self._follow_generators(plan, self._records.own.loaded)
        # All ranks now hold the same bulk, unless a callback changes it.
        may_change = state._has_reset_hooks()
        before = self._bulk_versions() if may_change else None
        if standing.is_survivor:
            state.on_reset()
        is_unchanged = not may_change or before == self._bulk_versions()
        state._has_common_bulk = plan.source is not Source.START and is_unchanged
        state._has_common_values = plan.is_sync_redundant
        try:
            state.sync()
        finally:
            state._has_common_bulk = state._has_common_values = False
        if plan.source is Source.START:
            self._inherit(plan, b"")
        if plan.must_commit:
            state.save()

    def hand_over(self) -> None:
        """All ranks have stopped for a resize or a stop, and have committed if they need to."""

    def _replicas(self) -> dict[str, Any]:
        return self._values.replicas()

    def _write(self, name: Name, step: int) -> None:
        self._journal.write(self._pack_together(name), name, step)

    def _begin_lagging(self, name: Name, step: int) -> None:
        """The arrays that a bookmark does not copy change only at the next update, or visibly."""
        packed, last = self._pack_together(name), self._records.last_step
        bookmark, bookmarker, arrays = last.bookmark, last.bookmarker, packed.arrays
        assert bookmark
        assert bookmarker
        steady = set(map(arrays.identity, bookmarker.pack(bookmark).tensors.values()))
        late = {
            key
            for key, each in packed.tensors.items()
            if arrays.is_on_gpu(each) and arrays.identity(each) in steady
        }
        self._journal.begin_lagging(
            packed, name, step, late, lambda: not late or bookmarker.holds(bookmark, True)
        )

    def _pack_together(self, name: Name) -> Packed:
        """The same on every rank, apart from pieces and what the optimizers train."""
        values, group, records = self._values, self._group, self._records
        packed, seat = values.pack(), own.capture(values, values.per_rank())
        apart = values.trained() | set(map(owner, packed.pieces))
        compared = packed.only(set(values.names) - apart if group.size() > 1 else ())
        reports = group.gather((roots.digests_of(compared), own.to_bytes(seat)), "elastic values")
        records.own.remember(name, group.rank(), seat)
        packed = packed.updated(records.roots.agree(group, compared, [each for each, _ in reports]))
        records.own.newest = records.own.encode([each for _, each in reports], has_all=True)
        packed.objects[RANKS] = records.own.newest
        return packed

    def _adopt_roots_values(self) -> None:
        """The old rank 0 may have gone, and this rank may be about to give the others its own."""
        values, records = self._values, self._records
        newer = records.roots.newer_than(
            values.pack(set(records.roots.names()) - values.per_rank())
        )
        values.install(newer, newer.objects)

    def _catch_up(self, plan: Plan) -> None:
        """The leader gives its live state to the ranks that are behind, or new."""
        values, records, rank = self._values, self._records, self._group.rank()
        packed = values.pack(values.shared())
        if rank == plan.leader:
            is_at_commit = rank not in plan.rewinding and records.own.newest
            alone = records.own.encode([own.to_bytes(own.capture(values, set()))], has_all=False)
            packed.objects[RANKS] = records.own.newest if is_at_commit else alone
        if rank not in plan.keeping:
            records.last_step.forget("it was receiving the state")
        step, overwrites = self._state._finished_steps, values.are_written_in_place
        shared = share(self._group, packed, plan.leader, step, overwrites=overwrites)
        if rank not in plan.keeping:
            values.require_same_names(shared.packed)
            values.install(shared.packed, values.shared())
            self._state._finished_steps = shared.step
            self._follow_generators(plan, shared.packed.objects[RANKS])

    def _follow_generators(self, plan: Plan, seats: bytes) -> None:
        """For a rank that has been given another state than its own."""
        if self._group.rank() in plan.seats:
            self._inherit(plan, seats)
        else:
            self._records.own.take_generators(self._values, seats, self._journal.name)

    def _inherit(self, plan: Plan, seats: bytes) -> None:
        number, step = plan.seats.get(self._group.rank()), self._state._finished_steps
        if number is None or (plan.source is Source.START and not step):
            return
        records, salt = self._records, (self._group.generation(), self._journal.name[1], step)
        records.own.inherit(self._values, seats, number, salt)
        seat = own.capture(self._values, self._values.per_rank())
        records.own.remember(self._journal.name, number, seat)

    def _bulk_versions(self) -> list[object]:
        packed = self._values.pack()
        return [packed.arrays.version(packed.tensors[name]) for name in packed.layout().bulk]


class Sharded(Replicated):
    """Each rank, or for tables each node, also has a part of its own, which another node copies."""

    def new_pacer(self) -> votes.Pacer:
        return _pacer_for_shards()

    def _replicas(self) -> dict[str, Any]:
        return {}

    def _write(self, name: Name, step: int) -> None:
        if has_tables := bool(keeping.users):
            keeping.quiesce()
        packed, parts = self._pack_together(name), None
        if packed.pieces or has_tables:
            is_last = self._state._is_finishing or termination.is_requested
            must_save = is_last and bool(self._group.settings().state_dir)
            parts = PartWriter(self._group, packed, has_tables, must_save)
        self._journal.write(packed, name, step, parts)


class Decentralized(Replicated):
    """Each rank trains a model of its own, and commits wait for nobody.

    Only the common part rolls back. A node's commit has one rank's model, for when none survives.
    """

    _is_shared = False

    def new_pacer(self) -> votes.Pacer:
        if not self._values.are_in_step():
            return votes.FreePacer()
        return _pacer_for_shards() if self._values.is_sharded() else votes.Pacer()

    def save(self) -> None:
        journal, group, values = self._journal, self._group, self._values
        if ledger := group.ledger():
            ledger.wait()
        self._keep_common()
        name = group.generation(), journal.name[1] + 1
        seat = own.capture(values, values.per_rank())
        self._records.own.remember(name, group.rank(), seat)
        if group.is_first() and self._state._holds_state():
            packed = values.pack()
            packed.objects[RANKS] = self._records.own.encode(
                [own.to_bytes(seat)], group.size() == 1
            )
            parts = PartWriter(group, packed, False, False) if packed.pieces else None
            journal.write(packed, name, self._state._finished_steps, parts, alone=True)

    def restore(self) -> None:
        if self._journal.common:
            self._install_common(self._journal.common)
            self._restore_own_values()
        else:
            super().restore()

    def resume(self, plan: Plan, standing: Standing) -> None:
        state, rank = self._state, self._group.rank()
        if plan.source is not Source.SURVIVORS:
            super().resume(plan, standing)
            if not self._journal.common:
                state.save()
            return
        if rank in plan.loading:
            state.restore()
        if standing.is_survivor:
            state.on_reset()
        if len(plan.keeping) < self._group.size():
            self._seat_newcomers(plan)
        self._take_common_from(plan.leader, plan.steps)
        self._inherit(plan, b"")
        self._values.sync_unpacked()
        state.save()

    def _seat_newcomers(self, plan: Plan) -> None:
        """They get the leader's values, and then the survivors' mean of those that have one."""
        values, rank = self._values, self._group.rank()
        names = [name for name in values.names if name in values.decentralized()]
        shared = share(self._group, values.pack(names if rank == plan.leader else ()), plan.leader)
        if rank not in plan.keeping:
            values.install(shared.packed, names)
        packed = values.pack(name for name in names if values.options(name) is None)
        if not values.are_written_in_place:
            packed = packed.copy()
        floating = [each for each in packed.tensors.values() if "F" in packed.arrays.code(each)]
        if rank in plan.keeping:
            floating = [packed.arrays.clone(each, to_host=False) for each in floating]
        for each in () if rank in plan.keeping else floating:
            each[...] = 0
        sums = {f"elastic mean {number}": each for number, each in enumerate(floating)}
        self._group.sum_all(sums, 1 / len(plan.keeping))
        if not (rank in plan.keeping or values.are_written_in_place):
            values.install(packed, packed.objects)

    def _take_common_from(self, leader: int, steps: int) -> None:
        is_leader = self._group.rank() == leader
        shared = share(self._group, self._pack_common() if is_leader else Packed(), leader)
        if not is_leader:
            self._install_common(shared.packed)
        self._state._steps = steps

    def _keep_common(self) -> None:
        journal = self._journal
        journal.common, journal.common_steps = self._pack_common().copy(), self._state._steps

    def _common_names(self) -> list[str]:
        decentralized = self._values.decentralized()
        return [name for name in self._values.shared() if name not in decentralized]

    def _pack_common(self) -> Packed:
        packed = self._values.pack(self._common_names())
        packed.add(
            _OPTIONS, {name: self._values.options(name) for name in self._values.decentralized()}
        )
        packed.add(_STEP, self._state._finished_steps)
        return packed

    def _install_common(self, packed: Packed) -> None:
        self._values.install(packed, self._common_names())
        self._state._finished_steps = packed.value(_STEP, borrow=False)
        for name, options in packed.value(_OPTIONS, borrow=False).items():
            if options is not None:
                self._values.set_options(name, options)


class ByReplica(Decentralized):
    """Groups of ranks each train a model, and the optimizer sees to newcomers.

    The common part is kept after nearly every step, so a fault redoes only those by which some
    replicas were ahead.
    """

    _keep_at = 0.0

    def new_pacer(self) -> votes.Pacer:
        optimizers = self._values.replica_optimizers()
        pacer = votes.ReplicaPacer(self._note_step, optimizers[0].does_any_member)
        for each in optimizers:
            each.stop_waiting_when(pacer.sees_regroup)
        return pacer

    def save(self) -> None:
        for each in self._values.replica_optimizers() if self._state._is_finishing else ():
            each.wait_for_state()
        super().save()

    def resume(self, plan: Plan, standing: Standing) -> None:
        if plan.source is not Source.SURVIVORS:
            super().resume(plan, standing)
        for each in self._values.replica_optimizers():
            each.regroup()
        if plan.source is Source.SURVIVORS:
            super().resume(plan, standing)

    def hand_over(self) -> None:
        """If there is time, a replica that leaves takes no progress with it."""
        state, group = self._state, self._group
        is_leaving = termination.is_requested or group.commits().ask(Newest())[0].is_leaving
        ranks = group.gather((is_leaving, state._steps), "elastic replicas")
        if not any(leaves for leaves, _ in ranks):
            return
        for each in self._values.replica_optimizers():
            each.merge()
        steps, leader = min((steps, rank) for rank, (_, steps) in enumerate(ranks))
        self._take_common_from(leader, steps)
        state._commit()
        if is_leaving:
            session.report("stopping", state._finished_steps)

    def _seat_newcomers(self, plan: Plan) -> None:
        """The optimizer has seen to them, without making the others wait."""

    def _note_step(self) -> None:
        self._state._report_state()
        if (started := time.monotonic()) >= self._keep_at:
            self._keep_common()
            self._keep_at = started + (time.monotonic() - started) / _KEEPING_SHARE


def _pacer_for_shards() -> votes.Pacer:
    may_lag = any(getattr(each, "_may_lag", False) for each in keeping.users)
    return votes.LoosePacer() if may_lag else votes.PromptPacer()
