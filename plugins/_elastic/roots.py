"""Makes rank 0's values the ones that are kept, such as a best loss that only it records."""

import zlib
from dataclasses import replace

from shoal._elastic.group import Group
from shoal._elastic.packing import Packed, owner
from shoal._elastic.sharing import share

# Of each attribute's pickle, and of each array.
Digests = tuple[dict[str, int], dict[str, int]]


def digests_of(packed: Packed) -> Digests:
    pickles = {name: zlib.crc32(each) for name, each in packed.objects.items()}
    return pickles, {name: packed.arrays.digest(each) for name, each in packed.tensors.items()}


def _differing(first: Digests, second: Digests) -> set[str]:
    pickles, arrays = (
        {name for name, _ in ours.items() ^ theirs.items()}
        for ours, theirs in zip(first, second, strict=True)
    )
    return pickles | set(map(owner, arrays))


class RootValues:
    """Those in which rank 0 differed from this rank at the last commit, and this rank's then."""

    def __init__(self) -> None:
        self._roots = Packed()
        self._own: Digests = {}, {}

    def agree(self, group: Group, own: Packed, everyones: list[Digests]) -> Packed:
        """Returns rank 0's of those in which any rank differs."""
        roots, ours = everyones[0], everyones[group.rank()]
        names = set().union(*(_differing(roots, each) for each in everyones))
        if not names:
            self.forget()
            return Packed()

        def is_sent(name: str) -> bool:
            return any(each[1].get(name) != roots[1][name] for each in everyones)

        shared = share(group, own.only(names), 0, is_sent=is_sent, overwrites=False).packed
        self._roots, self._own = (
            replace(shared.only(_differing(roots, ours)).copy(), spare=()),
            ours,
        )
        return shared

    def newer_than(self, packed: Packed) -> Packed:
        """Rank 0's of those that this rank has not touched since."""
        names = self._roots.objects.keys()
        touched = _differing(digests_of(packed.only(names)), self._own)
        return self._roots.only(names - touched)

    def names(self) -> list[str]:
        return list(self._roots.objects)

    def forget(self) -> None:
        self._roots = Packed()
