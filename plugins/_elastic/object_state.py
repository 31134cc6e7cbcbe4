"""A state whose attributes Shoal saves, restores and shares by itself."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal._elastic import policies, restart, termination
from shoal._elastic.commits import Journal
from shoal._elastic.group import Group
from shoal._elastic.records import Records
from shoal._elastic.rescue import Rescue
from shoal._elastic.resume import Plan, Position, Source, Standing
from shoal._elastic.state import Resumed, State
from shoal._elastic.values import Declared, Values
from shoal._elastic.votes import Pacer
from shoal._tables import keeping
from shoal.runtime.protocol.commits import Newest

# Up to this size, a new state saves itself. Above it, a copy in every rank costs too much.
_SMALL_BYTES = 64 << 20
_TABLES_EMPTIED = (
    "a fault came before the first commit, so the tables start empty: "
    "any rows assigned before elastic.run are lost"
)


class ObjectState(State):
    """Each keyword becomes an attribute that commits keep a deep copy of. Later ones are not kept.

    Inside `elastic.run`, `save` and `sync` are collective. Outside it, `save` makes a copy in this
    process alone.
    """

    def __init__(self, bcast_object: Any = None, get_rank: Any = None, **kwargs: Any) -> None:
        super().__init__()
        self._declared = Declared(list(kwargs))
        self._journal = Journal(Group())
        self._records = Records(self._journal)
        # Each removes the guard of an optimizer on a GPU.
        self._guards: list[Callable[[], None]] = []
        # Once a lagging commit has been dropped, one is owed, and none lags again.
        self._can_lag, self._owes_commit = True, False
        for name, value in kwargs.items():
            if hasattr(State, name) or name in vars(self):
                raise ValueError(f"{name!r} cannot be part of a state, which uses that name itself")
            setattr(self, name, value)
        packed = self._tracked_values().pack()
        arrays = [*packed.tensors.values(), *(each.array for each in packed.pieces.values())]
        if sum(each.nbytes for each in arrays) <= _SMALL_BYTES:
            self._journal.private = packed.copy()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def decentralize(self, *names: str, in_step: bool = True) -> None:
        """Makes these attributes each rank's own. A decentralized optimizer does so by itself.

        After a fault or resize, survivors keep theirs as they are, and a newcomer gets their mean.
        Give `in_step=False` if ranks may be at different steps, as with windows.
        """
        self._declared.decentralized, self._declared.are_in_step = self._known(names), in_step

    def keep_per_rank(self, *names: str) -> None:
        """Makes commits keep these attributes for each rank, and not rank 0's for all.

        A survivor keeps its own. A worker that starts from a commit takes those of a rank that has
        gone, if there is one, and otherwise keeps the values that it was made with.
        """
        self._declared.per_rank |= self._known(names)

    def save(self) -> None:
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._journal.drop_lagging()
            self._may_lag &= self._can_lag and bool(self._guards)
            if self._may_lag:
                self._note_step(is_needed=True)
            self._commit_policy().save()
            self._owes_commit = False
            # Until a lagging commit is whole, only a bookmark keeps its step.
            self._begin_bookmarks(is_needed=bool(self._journal.lagging))

    def restore(self) -> None:
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._records.last_step.forget("the script was rolling back")
            self._commit_policy().restore()
            self._records.roots.forget()
            self._begin_bookmarks()

    def sync(self) -> None:
        """Gives every rank the live state of rank 0."""
        if not self._has_common_bulk:
            self._records.last_step.forget("the ranks were taking rank 0's state")
        policies.Policy(self, self._tracked_values(), self._records).sync()

    def _known(self, names: tuple[str, ...]) -> set[str]:
        if unknown := sorted(set(names) - set(self._declared.names)):
            raise ValueError(f"the state has no attribute {unknown[0]!r}")
        return set(names)

    def _tracked_values(self) -> Values:
        """Made when needed, as policies are, so that no cycle keeps a dropped state alive."""
        return Values(self, self._declared, self._journal.group)

    def _commit_policy(self) -> policies.Policy:
        if self._pacer:
            return self._training_policy()
        return policies.Local(self, self._tracked_values(), self._records)

    def _training_policy(self) -> policies.Replicated:
        if (values := self._tracked_values()).replica_optimizers():
            return policies.ByReplica(self, values, self._records)
        if values.decentralized():
            return policies.Decentralized(self, values, self._records)
        kind = policies.Sharded if values.is_sharded() else policies.Replicated
        return kind(self, values, self._records)

    def _has_stock_methods(self) -> bool:
        return (type(self).save, type(self).restore) == (ObjectState.save, ObjectState.restore)

    def _obstacle(self) -> str:
        """Why one rank's values are not all that a commit keeps, if they are not."""
        values = self._tracked_values()
        if not (self._has_stock_methods() and values.are_all_packed()):
            return "the state has its own way to save or restore"
        if values.replica_optimizers():
            return "its replicas differ"
        return "the state is sharded" if values.is_sharded() else ""

    def _hand_over(self) -> None:
        self._training_policy().hand_over()

    def _holds_state(self) -> bool:
        return not any(each.is_waiting for each in self._tracked_values().replica_optimizers())

    def _new_pacer(self) -> Pacer:
        return self._training_policy().new_pacer()

    def _new_rescue(self) -> Rescue | None:
        if not self._journal.group.is_first():
            return None
        values, steps = self._tracked_values(), lambda: self._finished_steps
        return Rescue(values, self._records, steps, self._can_commit_alone(self._obstacle()))

    def _can_commit_alone(self, obstacle: str) -> bool:
        if self._journal.lagging:  # Its buffer is in use.
            return False
        return not obstacle and (not self._declared.per_rank or self._journal.group.size() == 1)

    def _begin_bookmarks(self, is_needed: bool = False) -> None:
        if not self._pacer:
            return
        obstacle, settings = self._obstacle(), self._journal.group.settings()
        if self._rescue:
            self._rescue.is_possible = self._can_commit_alone(obstacle)
        is_of_use = self._journal.group.is_elastic() or settings.state_dir
        values = self._tracked_values()
        self._records.last_step.begin(values, obstacle if is_of_use else "unused")
        self._remove_guards()
        if is_of_use and not obstacle and not values.decentralized():
            self._guards = values.guard_updates(self._before_update)
        self._note_step(is_needed)

    def _remove_guards(self) -> None:
        while self._guards:
            self._guards.pop()()

    def _before_update(self) -> None:
        """Garbage in the gradients would reach every rank's weights, and leave no live state."""
        if not self._finished_steps:  # The script may never call step_done().
            return
        if not self._journal.lagging:
            self._journal.group.confirm()
            return
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._can_lag = self._journal.finish_lagging()
            self._owes_commit = not self._can_lag
            if self._rescue and self._can_lag:
                self._rescue.is_possible = self._can_commit_alone(self._obstacle())

    def _end_step(self) -> None:
        if self._guards and (ledger := self._journal.group.ledger()):
            ledger.wait()  # The last bookmark is better than one that cannot be proved.
        self._note_step()
        if self._guards:
            self._before_update()
            if self._owes_commit:
                self._commit()

    def _are_ranks_in_step(self) -> bool:
        return super()._are_ranks_in_step() and not self._tracked_values().decentralized()

    def _note_step(self, is_needed: bool = False) -> None:
        if self._finished_steps:
            journal = self._journal
            position = Position(journal.group.generation(), self._finished_steps, journal.name[1])
            self._records.last_step.mark(position, is_needed or bool(self._declared.per_rank))

    def _can_resize_live(self) -> bool:
        """A node that leaves needs the commit, and a small one costs nothing."""
        group, last = self._journal.group, self._records.last_step
        if isinstance(self._training_policy(), policies.Decentralized):  # Its ranks do not meet.
            return False
        self._note_step(is_needed=True)
        held, _ = group.commits().ask(Newest())
        is_needed = not last.bookmark or held.is_leaving or termination.is_requested
        highest = group.highest(
            [is_needed, held.commit.size if held.commit else 0], "elastic resize"
        )
        return bool(highest and not highest[0] and highest[1] > _SMALL_BYTES)

    def _changes(self) -> int:
        return self._records.last_step.changes

    def _note_join(self) -> None:
        """The ranks have taken different numbers of steps, so the count names no one state."""
        super()._note_join()
        self._journal.drop_lagging()
        self._records.last_step.forget("the ranks had called join()")
        if self._rescue:
            self._rescue.is_possible = False

    def _note_interruption(self, wanted_rollback: str) -> None:
        self._remove_guards()
        self._journal.drop_lagging()
        if wanted_rollback:
            self._records.last_step.forget(wanted_rollback)
        self._records.last_step.audit(self._journal.group.ledger())

    def _note_entry(self) -> None:
        if self._journal.group.is_elastic():
            self._records.resharder.survey(self._tracked_values())

    def _note_end(self) -> None:
        super()._note_end()
        self._remove_guards()
        self._journal.drop_lagging()
        self._records.last_step.forget("")

    def _progress_mark(self) -> int:
        return self._journal.mark

    def _must_regroup(self) -> bool:
        if not (self._pacer and self._tracked_values().decentralized()):
            return super()._must_regroup()
        verdict = self._pacer.vote()
        return bool(verdict and verdict.regroup)

    def _fetch(self, own: Standing, has_regrouped: bool) -> Callable[[], Resumed]:
        policy, journal, records = self._training_policy(), self._journal, self._records
        if not records.has_started:
            records.has_started = True
            self._tracked_values().note_start()
        records.own.note_seeds()
        if not self._holds_state():
            own = own._replace(is_survivor=False)
        if has_regrouped:
            own = records.resharder.lay_out(self._tracked_values(), own, self._has_stock_methods())
        own = own._replace(
            wants_rollback=own.wants_rollback
            or (own.has_faulted and records.last_step.is_unmarkable),
            step=self._finished_steps,
            position=records.last_step.prove(),
            doubt=records.last_step.doubt,
            has_own_values=bool(self._declared.per_rank),
            has_reset_hooks=self._has_reset_hooks(),
            seats=records.own.numbers,
            seeds=records.own.seeds,
        )
        plan, standings = journal.fetch(own, isinstance(policy, policies.Decentralized))
        restart.restart_if_needed(plan, standings)
        records.own.compare_seeds([dict(each.seeds) for each in standings])
        if plan.source is Source.START and has_regrouped and not own.is_ahead and keeping.users:
            journal.group.say(_TABLES_EMPTIED)

        def resume() -> Resumed:
            policy.resume(plan, own)
            self._begin_bookmarks(is_needed=True)
            if plan.source is Source.LIVE and plan.commit and plan.commit.name == journal.name:
                journal.fetch_behind_training(plan, standings)
            return _describe(plan, own.has_faulted, self._finished_steps)

        return resume


def _describe(plan: Plan, has_faulted: bool, step: int) -> Resumed:
    if not has_faulted or plan.source is Source.SURVIVORS:
        return Resumed(has_faulted)
    if plan.keeping:
        return Resumed(False, f"from the survivors' step {step}" if step else "")
    commit = f"the commit of step {step}" if step else "the last commit"
    return Resumed(True, f"from {commit}" + (f", since {plan.doubt}" if plan.doubt else ""))
