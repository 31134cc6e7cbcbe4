"""Captures and installs a state's named values. A framework adds those that it keeps in place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from shoal._elastic import arrays
from shoal._elastic.group import Group
from shoal._elastic.packing import Packed
from shoal._tables import keeping
from shoal.runtime.base.errors import MismatchError

# Beside the attributes, a commit has under this name what each rank keeps for itself.
RANKS = "(ranks)"
# Beside its leaves, a captured pytree has under this key its outline, its pickled structure if it
# has one, and how each leaf becomes an array again. Snapshots hold this.
STRUCTURE = "(pytree)"


@dataclass
class Declared:
    """What the script has said of its state."""

    names: list[str]
    decentralized: set[str] = field(default_factory=set)
    are_in_step: bool = True
    per_rank: set[str] = field(default_factory=set)


class Watch(Protocol):
    """Over a value that changes only late in a step, and may be too large to copy after each."""

    def mark(self) -> Any: ...

    def is_at(self, mark: Any, is_script_paused: bool) -> bool:
        """Whether `capture_at` can give the value as it was then."""

    def capture_at(self, mark: Any) -> object:
        """The mark stays as it is, whatever becomes of a value that has been given this."""

    def undo(self, mark: Any) -> bool:
        """For a value that `is_at` the mark. False if only loading can take it back there."""

    def close(self) -> None: ...


class Replica(Protocol):
    """An optimizer whose ranks train in groups, and that hands its state to newcomers by itself."""

    @property
    def is_waiting(self) -> bool:
        """Whether that state is still on its way here. Training goes on meanwhile."""

    def regroup(self) -> None: ...
    def merge(self) -> None: ...
    def wait_for_state(self) -> None: ...
    def does_any_member(self, flag: bool) -> bool: ...
    def stop_waiting_when(self, method: Callable[[], bool]) -> None: ...


class Values:
    """A view of `owner`'s attributes, each of which is replaced by a copy."""

    # Whether writing into the arrays that `pack` gives is a way to change the values.
    are_written_in_place = True

    def __init__(self, owner: object, declared: Declared, group: Group) -> None:
        self.owner, self.names, self._declared = owner, declared.names, declared
        self._group, self.ledger = group, group.ledger

    def pack(self, names: Iterable[str] | None = None) -> Packed:
        packed = Packed()
        for name in self.names if names is None else names:
            packed.add(name, self._capture(name))
        return packed

    def require_same_names(self, packed: Packed) -> None:
        saved = packed.objects.keys() - {RANKS}
        if saved - self.per_rank() != set(self.shared()):
            raise MismatchError(
                f"the saved state has {sorted(saved)}, this one {sorted(self.names)}"
            )

    def install(self, packed: Packed, names: Iterable[str], is_sync: bool = False) -> None:
        for name in names:
            with self._fitting(name):
                self._install(name, packed, is_sync)

    def put_back(self, name: str, captured: object) -> None:
        """Installs what its watch has captured."""
        with self._fitting(name):
            self._load(name, captured, is_sync=False)

    def per_rank(self) -> set[str]:
        """Those that each rank keeps for itself."""
        generators = [id(each.itself) for each in arrays.current().generators().values()]
        found = {name for name in self.names if id(getattr(self.owner, name)) in generators}
        return self._declared.per_rank | found

    def shared(self) -> list[str]:
        per_rank = self.per_rank()
        return [name for name in self.names if name not in per_rank]

    def trained(self) -> set[str]:
        """Those whose large arrays the optimizers keep alike on all ranks."""
        return set()

    def replicas(self) -> dict[str, Any]:
        """The arrays that can differ between ranks only by a fault."""
        return {}

    def decentralized(self) -> set[str]:
        """Those that each rank trains by itself."""
        return self._declared.decentralized

    def replica_optimizers(self) -> list[Replica]:
        return []

    def are_in_step(self) -> bool:
        return self._declared.are_in_step

    def is_sharded(self) -> bool:
        return bool(keeping.users) or self.is_bound_to_ranks()

    def is_bound_to_ranks(self) -> bool:
        """Whether any lies on a device mesh."""
        return arrays.current().may_have_meshes() and bool(self.pack().meshes)

    def are_all_packed(self) -> bool:
        """Whether `pack` and `install` do all that a commit and a rollback do."""
        return True

    def sync_unpacked(self) -> None:
        pass

    def options(self, name: str) -> object:
        """What a decentralized value shares with other ranks'. One with any has no mean."""
        return None

    def set_options(self, name: str, options: Any) -> None:
        raise NotImplementedError

    def note_start(self) -> None:
        """The script has set the values up, and training is about to change them."""

    def note_overwritten(self, names: list[str]) -> None:
        """At the start of training, these have differed from rank 0's."""

    def guard_updates(self, guard: Callable[[], None]) -> list[Callable[[], None]]:
        """Has it called before each update of weights on a GPU. Each result undoes a part."""
        return []

    def watchable(self) -> dict[str, object]:
        return {}

    def watch(self, name: str) -> Watch:
        raise NotImplementedError

    def _capture(self, name: str) -> object:
        return getattr(self.owner, name)

    def _install(self, name: str, packed: Packed, is_sync: bool) -> None:
        setattr(self.owner, name, packed.value(name, borrow=False))

    def _load(self, name: str, captured: Any, is_sync: bool) -> None:
        """Into a value that is kept in place."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _fitting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, KeyError) as error:
            if self._group.has_aborted():  # Shards come from other ranks, and one is lost.
                raise
            raise MismatchError(f"the saved {name!r} does not fit this one: {error}") from error
