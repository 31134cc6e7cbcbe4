"""One collective on a list of arrays, such as a pytree's leaves, into memory that is given.

A rank with a leaf too many would wait for ever, or pair it with the next call's. So the first
request of each call carries a digest of the whole list, and the others start only after it.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from shoal._collectives import handles, session
from shoal._collectives.framework import BFLOAT16
from shoal._collectives.objects import allgather_object
from shoal._collectives.ops import Reducing, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._collectives.team import Team
from shoal._decentralized.mixing import Mixing, plan_mixing
from shoal.numpy._arrays import Array
from shoal.runtime.base.errors import MismatchError

# "reduce" sums on the root, and gives the others zeros.
Kind = Literal[
    "allreduce",
    "broadcast",
    "reduce",
    "allgather",
    "reducescatter",
    "alltoall",
    "neighbor_allreduce",
]
Pairs = tuple[tuple[int, float], ...]

# Well below the limit on requests in flight.
_BATCH = 4096


@dataclass(frozen=True)
class Collective:
    kind: Kind
    name: str
    process_set: ProcessSet = global_process_set
    how: Reducing = Reducing(Sum)  # noqa: RUF009
    root: int = 0
    # The number of members, if the shapes were made for it.
    size: int = 0
    # Those of `neighbor_allreduce`, and whether each message goes the other way.
    weights: tuple[float | None, Pairs | None, Pairs | None] = None, None, None
    is_reversed: bool = False
    # Whether it reduces a training step's gradients.
    is_step: bool = False
    # Whether a worker that has yet to join may skip it, since its state will be replaced.
    is_optional: bool = False


class Leaf(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.path or 'an array'} of {self.dtype}{list(self.shape)}"


def core_dtype(dtype: np.dtype[Any], is_reduced: bool) -> Any:
    """As which the core takes it. None if it cannot."""
    if dtype.name == "bfloat16":
        return BFLOAT16
    if dtype.name.startswith("float8"):
        return None if is_reduced else np.dtype(np.uint8)
    return dtype if dtype.char in "?bhilqBHILQefdFD" else None


class _Unlocked:
    def __init__(self, array: Array) -> None:
        self._owner, described = array, array.__array_interface__
        self.__array_interface__ = described | {"data": (described["data"][0], False)}


def as_writable(array: Any) -> Array:
    """With no copy on the CPU. It is for code that takes only such arrays, and changes nothing."""
    host = np.asarray(array, order="C")
    return np.asarray(_Unlocked(host)).view(host.dtype)


def as_stored(array: Array) -> Array:
    """A view in a dtype that commits copy as it is."""
    if array.dtype.kind in "bifc" and not array.dtype.name.startswith("float8"):
        return array
    return array.view(BFLOAT16 if array.dtype.name == "bfloat16" else f"i{array.itemsize}")


class Exchange:
    """It reads the job's size and topology whenever it runs."""

    def __init__(self, collective: Collective, leaves: Sequence[Leaf]) -> None:
        self._collective, self._leaves = collective, list(leaves)
        self._what = collective.kind, tuple(collective.how), collective.root
        digest = hashlib.blake2b(repr((self._what, self._leaves)).encode(), digest_size=6)
        self._digest = digest.hexdigest()
        self._header = np.empty((0, int(self._digest, 16)), np.float32)
        self._names = [f"{collective.name} {n}{each.path}" for n, each in enumerate(leaves)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], first: int = 0) -> None:
        """On the leaves from number `first` on. They have the core's dtypes, and are contiguous."""
        collective, order = self._collective, list(range(len(inputs)))
        if collective.is_optional and session.is_late():
            for source, target in zip(inputs, outputs, strict=True):
                np.copyto(target, source)
            return
        if first == 0:
            self._begin(inputs, outputs, order)
        for at in range(0, len(order), _BATCH):
            started = []
            try:
                for n in order[at : at + _BATCH]:
                    started.append(self._start(inputs[n], outputs[n], self._names[first + n]))
            finally:
                handles.wait_for_all(started)
        if collective.kind == "reduce" and session.rank() != collective.root:
            for each in outputs:
                each[...] = 0

    def agree(self) -> None:
        """Raises MismatchError unless the ranks that take part have the same leaves."""
        collective, header = self._collective, self._header
        if collective.size not in (0, size := len(members_of(collective.process_set))):
            raise RuntimeError(
                f"this {collective.kind} was compiled for {collective.size} ranks, and there are "
                f"now {size}; compile it again after each resize"
            )
        if collective.kind == "neighbor_allreduce":
            try:
                self._mixing(is_checked=True).start(header, collective.name, blocking=True)
            except MismatchError as error:
                if str(header.shape[1]) not in str(error):
                    raise
                own = ", ".join(map(str, self._leaves[:8])) + ", ..." * (len(self._leaves) > 8)
                raise MismatchError(
                    f"in {collective.name!r}, a neighbour's arrays differ from those of rank "
                    f"{session.rank()}, which has {own}"
                ) from None
        else:
            self._lead(header, header, Reducing(Sum))

    def _begin(self, inputs: Sequence[Array], outputs: Sequence[Array], order: list[int]) -> None:
        """The smallest leaf of an allreduce can carry the digest itself, and so leaves `order`."""
        collective = self._collective
        if collective.kind == "allreduce" and collective.process_set is global_process_set:
            order.remove(smallest := min(order, key=lambda n: inputs[n].size))
            self._lead(inputs[smallest], outputs[smallest], collective.how)
        else:
            self.agree()
        if collective.is_step:
            session.count_step()

    def _lead(self, source: Array, target: Array, how: Reducing) -> None:
        name, process_set = self._collective.name, self._collective.process_set
        try:
            if process_set is global_process_set:
                session.queue.allreduce(source, target, *how, name, self._digest, None, True)
            else:
                self._team().allreduce(source, how, name, in_place=True, blocking=True)
        except MismatchError:
            ranks = allgather_object((self._what, self._leaves), f"{name}'s leaves", process_set)
            raise MismatchError(
                f"ranks differ in {name!r}: {_first_difference(members_of(process_set), ranks)}"
            ) from None

    def _start(self, source: Array, target: Array, name: str) -> int:
        collective = self._collective
        kind, how, root = collective.kind, collective.how, collective.root
        if collective.process_set is global_process_set and kind in ("allreduce", "reduce"):
            handle = session.queue.allreduce(source, target, *how, name, None, None, False)
        elif collective.process_set is global_process_set and kind == "broadcast":
            handle = session.queue.broadcast(source, target, root, name, None, None, False)
        elif kind == "allgather":
            handle = self._team().allgather(source, name, False, target)
        elif kind in ("reducescatter", "alltoall"):
            team, counts = self._team(), [len(source) // collective.size] * collective.size
            if kind == "alltoall":
                handle = team.alltoall(source, counts, name, False, target)
            else:
                handle = team.reducescatter(source, counts, how, name, False, target)
        else:
            np.copyto(target, source)
            if kind == "neighbor_allreduce":
                handle = self._mixing(is_checked=False).start(target, name, False, in_place=True)
            elif kind == "broadcast":
                handle = self._team().broadcast(target, root, name, in_place=True, blocking=False)
            else:
                handle = self._team().allreduce(target, how, name, in_place=True, blocking=False)
        return int(handle)

    def _team(self) -> Team:
        ranks = members_of(self._collective.process_set)
        return Team(ranks, f"leaves of {ranks}")

    def _mixing(self, is_checked: bool) -> Mixing:
        own, *others = self._collective.weights
        sources, destinations = (None if each is None else dict(each) for each in others)
        mixing = plan_mixing(own, sources, destinations, is_checked)
        if self._collective.is_reversed:
            return mixing._replace(sources=mixing.destinations, destinations=mixing.sources)
        return mixing


def _first_difference(ranks: list[int], calls: list[tuple[Any, list[Leaf]]]) -> str:
    rank, (what, leaves) = next(
        pair for pair in zip(ranks, calls, strict=True) if pair[1] != calls[0]
    )
    if what != calls[0][0]:
        ours, theirs = (
            f"{kind} with op {op}, factors {before:g} and {after:g}, and root {root}"
            for kind, (op, before, after), root in (calls[0][0], what)
        )
        return f"rank {ranks[0]} calls {ours}, but rank {rank} calls {theirs}"
    pairs = itertools.zip_longest(calls[0][1], leaves, fillvalue="no further array")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return f"rank {ranks[0]} has {first} where rank {rank} has {second}"
