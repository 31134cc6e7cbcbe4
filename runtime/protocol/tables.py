"""How tables are described, and what workers ask of them."""

import enum
from typing import Annotated, Literal, NamedTuple

import msgspec

from shoal.runtime.protocol.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]
# A number for one way of dividing the tables, and a shard's place in it.
ShardName = tuple[int, int]
# The layout of the shards that a snapshot gives.
FROM_STORAGE = -1
# Begins the note of a chunk that is for the tables, and not for a window.
MARK = b"T"


class Spec(msgspec.Struct, frozen=True, array_like=True):
    """Snapshots hold these, so their form is part of the format."""

    name: str
    dtype: Literal["float32", "float64"]
    width: Annotated[int, msgspec.Meta(gt=0, le=1 << 32)]
    seed: Size = 0
    spread: float = 0.0
    is_dense: bool = False

    @property
    def row_bytes(self) -> int:
        return self.width * (8 if self.dtype == "float64" else 4)


class Method(enum.IntEnum):
    ADD, SGD, ADAGRAD, ADAM, SPARSE_ADAM = range(5)


class Rule(NamedTuple):
    """As in cpp/tables/rules.h."""

    method: Method = Method.ADD
    rate: float = 1.0
    step: float = 1.0
    weight_decay: float = 0.0
    first: float = 0.0
    second: float = 0.0
    epsilon: float = 0.0
    is_variant: bool = False
    maximizes: bool = False

    def state_of(self, spec: Spec) -> Spec | None:
        """The table that has the optimizer's state, row for row."""
        slots = (0, int(self.first != 0), 1, 2, 2)[self.method]
        name = f"{spec.name} ({self.method.name.lower()} state)"
        return Spec(name, spec.dtype, slots * spec.width, is_dense=spec.is_dense) if slots else None


class Request(msgspec.Struct, frozen=True, array_like=True):
    """Its data is the ids, and for a write or an update their rows.

    With `reads`, the reply has the rows as they then are. That to a listing has up to `count` ids.
    """

    shard: ShardName
    spec: Spec
    action: Literal["read", "write", "update", "list"]
    count: Size
    reads: bool = False
    rule: Rule = Rule()
    start: Size = 0


class OpenTable(Message, frozen=True):
    shard: ShardName
    spec: Spec


class Opened(Message, frozen=True):
    """The offsets of its allocations. It comes with the descriptor of the arena."""

    kept: int
    fresh: int


class ListTables(Message, frozen=True):
    pass


class SettleTables(Message, frozen=True):
    """Makes the tables those of the node's newest commit, which must be whole on every node.

    After a fault, `rolls_back` drops what has been written since.
    """

    rolls_back: bool


class ShardListing(Message, frozen=True):
    shards: list[tuple[ShardName, list[Spec]]]


TableRequest = OpenTable | ListTables | SettleTables
