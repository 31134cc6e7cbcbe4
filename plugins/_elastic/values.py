"""Captures and installs a state's named values. A framework adds those that it keeps in place."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from shoal._elastic import arrays
from shoal._elastic.group import Group
from shoal._elastic.packing import Packed
from shoal._tables import keeping
from shoal.runtime.base.errors import MismatchError


@dataclass
class Declared:
    """What the script has said of its state."""

    names: list[str]
    per_rank: set[str] = field(default_factory=set)
    are_in_step: bool = True


class Watch(Protocol):
    """Over a value that is too large to copy after each step, and changes only late in one."""

    def mark(self) -> Any: ...

    def is_at(self, mark: Any, is_script_paused: bool) -> bool: ...

    def capture_at(self, mark: Any) -> object: ...

    def close(self) -> None: ...


class Values:
    """A view of `owner`'s attributes, each of which is replaced by a copy."""

    def __init__(self, owner: object, declared: Declared, group: Group) -> None:
        self.owner, self.names, self._declared = owner, declared.names, declared
        self._group = group

    def pack(self, names: Iterable[str] | None = None) -> Packed:
        packed = Packed()
        for name in self.names if names is None else names:
            packed.add(name, self._capture(name))
        return packed

    def install(self, packed: Packed, names: Iterable[str] | None = None) -> None:
        if names is None and packed.objects.keys() != set(self.names):
            raise MismatchError(
                f"the saved state has {sorted(packed.objects)}, this one {sorted(self.names)}"
            )
        for name in self.names if names is None else names:
            try:
                self._install(name, packed)
            except (RuntimeError, ValueError, KeyError) as error:
                if self._group.has_aborted():  # Shards come from other ranks, and one is lost.
                    raise
                raise MismatchError(f"the saved {name!r} does not fit this one: {error}") from error

    def per_rank(self) -> set[str]:
        """Those in which ranks differ."""
        return self._declared.per_rank

    def are_in_step(self) -> bool:
        return self._declared.are_in_step

    def is_sharded(self) -> bool:
        return bool(keeping.users) or self.is_bound_to_ranks()

    def is_bound_to_ranks(self) -> bool:
        """Whether they can be given another number of ranks only by making them anew."""
        return arrays.current().may_have_meshes() and bool(self.pack().meshes)

    def are_all_packed(self) -> bool:
        """Whether `pack` has all that a commit keeps of them."""
        return True

    def sync_unpacked(self) -> None:
        pass

    def options(self, name: str) -> object:
        """What a per-rank value has in common with the other ranks'. One with any has no mean."""
        return None

    def set_options(self, name: str, options: Any) -> None:
        raise NotImplementedError

    def watchable(self) -> dict[str, object]:
        return {}

    def watch(self, name: str) -> Watch:
        raise NotImplementedError

    def _capture(self, name: str) -> object:
        return getattr(self.owner, name)

    def _install(self, name: str, packed: Packed) -> None:
        setattr(self.owner, name, packed.value(name, borrow=False))
