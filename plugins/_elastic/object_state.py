"""A state whose attributes Shoal saves, restores and shares by itself."""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shoal._elastic import policies
from shoal._elastic.commits import Journal
from shoal._elastic.group import Group
from shoal._elastic.rescue import Rescue
from shoal._elastic.resume import Source, Standing
from shoal._elastic.state import State
from shoal._elastic.values import Declared, Values
from shoal._elastic.votes import Pacer
from shoal._tables import keeping
from shoal.runtime.protocol.stdio import Notice

# Up to this size, a new state saves itself. Above it, a copy in every rank costs too much.
_SAVED_AT_ONCE = 64 << 20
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
        for name, value in kwargs.items():
            if hasattr(State, name) or name in vars(self):
                raise ValueError(f"{name!r} cannot be part of a state, which uses that name itself")
            setattr(self, name, value)
        packed = self._tracked_values().pack()
        arrays = [*packed.tensors.values(), *(each.array for each in packed.pieces.values())]
        if sum(each.nbytes for each in arrays) <= _SAVED_AT_ONCE:
            self._journal.private = packed.copy()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def decentralize(self, *names: str, in_step: bool = True) -> None:
        """Makes these attributes each rank's own. A decentralized optimizer does so by itself.

        After a fault or resize, survivors keep theirs as they are, and a newcomer gets their mean.
        Give `in_step=False` if ranks may be at different steps, as with windows.
        """
        if unknown := sorted(set(names) - set(self._declared.names)):
            raise ValueError(f"the state has no attribute {unknown[0]!r}")
        self._declared.per_rank, self._declared.are_in_step = set(names), in_step

    def save(self) -> None:
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._commit_policy().save()

    def restore(self) -> None:
        with self._rescue.standing_back() if self._rescue else contextlib.nullcontext():
            self._commit_policy().restore()

    def sync(self) -> None:
        """Gives every rank the live state of rank 0."""
        policies.Policy(self, self._tracked_values(), self._journal).sync()

    def _tracked_values(self) -> Values:
        """Made when needed, as policies are, so that no cycle keeps a dropped state alive."""
        return Values(self, self._declared, self._journal.group)

    def _commit_policy(self) -> policies.Policy:
        if self._pacer:
            return self._training_policy()
        return policies.Local(self, self._tracked_values(), self._journal)

    def _training_policy(self) -> policies.Replicated:
        if (values := self._tracked_values()).per_rank():
            return policies.PerRank(self, values, self._journal)
        kind = policies.Sharded if values.is_sharded() else policies.Replicated
        return kind(self, values, self._journal)

    def _has_stock_save(self) -> bool:
        """A subclass's own may keep more, which no rank could then commit alone."""
        return type(self).save is ObjectState.save

    def _new_pacer(self) -> Pacer:
        return self._training_policy().new_pacer()

    def _new_rescue(self) -> Rescue | None:
        if not self._journal.group.is_first():
            return None
        values, steps = self._tracked_values(), lambda: self._finished_steps
        return Rescue(values, self._journal, steps, self._has_stock_save())

    def _is_bound_to_ranks(self) -> bool:
        return self._tracked_values().is_bound_to_ranks()

    def _progress_mark(self) -> int:
        return self._journal.mark

    def _must_regroup(self) -> bool:
        if not (self._pacer and self._tracked_values().per_rank()):
            return super()._must_regroup()
        verdict = self._pacer.vote()
        return bool(verdict and verdict.regroup)

    def _fetch(self, own: Standing, has_regrouped: bool) -> Callable[[], None]:
        policy, group = self._training_policy(), self._journal.group
        plan = self._journal.fetch(own, isinstance(policy, policies.PerRank))
        starts_anew = plan.source is Source.LEADER and has_regrouped and not own.is_ahead
        if starts_anew and keeping.users and group.rank() == 0:
            group.commits().tell(Notice(_TABLES_EMPTIED))
        return functools.partial(policy.resume, plan, own)
