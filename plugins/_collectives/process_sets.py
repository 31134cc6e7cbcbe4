"""Subsets of the job's ranks, for collectives that the others take no part in."""

import itertools
from collections.abc import Iterable
from typing import Any

from shoal._collectives import session


class ProcessSet:
    """From ranks, or an mpi4py communicator. Register it with `init` or `add_process_set`.

    A resize gives ranks new numbers, and so unregisters every set but the global one.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm = ranks_or_comm if hasattr(ranks_or_comm, "Get_group") else None
        self._ranks = read_ranks(ranks_or_comm)

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    def size(self) -> int | None:
        """None until the set is registered, as for `rank` and `included`."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's number within the set."""
        if self.process_set_id is not None and not self.included():
            raise ValueError(f"rank {session.rank()} is not in {self}")
        return None if self.process_set_id is None else self.ranks.index(session.rank())

    def included(self) -> bool | None:
        return None if self.process_set_id is None else session.rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet({self.ranks})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return _of_ranks, (self._ranks,)


class _Everyone(ProcessSet):
    process_set_id, mpi_comm = 0, None

    def __new__(cls) -> ProcessSet:  # type: ignore[misc]
        """Only for older pickles, which describe the set and do not name it."""
        return global_process_set

    @property
    def ranks(self) -> list[int]:
        return list(range(session.size()))

    def __repr__(self) -> str:
        return "global_process_set"

    __reduce__ = __repr__  # The name of the one instance.


global_process_set: ProcessSet = object.__new__(_Everyone)
_registered: dict[int, ProcessSet] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, or a list of ranks. It waits for no other rank."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if any(added.ranks == each.ranks for each in (global_process_set, *_registered.values())):
        raise ValueError(f"a process set of the ranks {added.ranks} exists already")
    if added.ranks[-1] >= session.size():
        raise ValueError(f"{added} does not fit a job of {session.size()} ranks")
    added.process_set_id = next(
        number for number in itertools.count(1) if number not in _registered
    )
    _registered[added.process_set_id] = added
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """False for the global set, and for one that is not registered."""
    if _registered.get(process_set.process_set_id or 0) is not process_set:
        return False
    del _registered[process_set.process_set_id or 0]
    process_set.process_set_id = None
    return True


def members_of(process_set: ProcessSet) -> list[int]:
    """For a collective, which only a member of a registered set may call."""
    if process_set is global_process_set:
        return process_set.ranks
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    if process_set.process_set_id is None:
        raise ValueError(
            f"{process_set} is not registered; call add_process_set(), and again after each resize"
        )
    process_set.rank()
    return process_set.ranks


def read_ranks(given: Any) -> list[int]:
    if hasattr(given, "Get_group"):
        from mpi4py import MPI

        group = given.Get_group()
        given = group.Translate_ranks(list(range(group.size)), MPI.COMM_WORLD.Get_group())
    ranks = list(given) if isinstance(given, Iterable) else []
    are_ranks = all(hasattr(each, "__index__") and each >= 0 for each in ranks)
    if not ranks or not are_ranks or len(set(ranks)) < len(ranks):
        raise ValueError(f"a process set needs ranks, each once, not {given!r}")
    return sorted(map(int, ranks))


def _of_ranks(ranks: list[int]) -> ProcessSet:
    """A copy is the set itself, if that is registered."""
    return next((each for each in _registered.values() if each.ranks == ranks), ProcessSet(ranks))


def _unregister_all() -> None:
    for process_set in list(_registered.values()):
        remove_process_set(process_set)


session.after_shutdown.append(_unregister_all)
session.after_rendezvous.append(_unregister_all)
