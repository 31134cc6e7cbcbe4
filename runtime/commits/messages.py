"""What a worker asks of its node's vault. Each question gets `Held` or `Denied`."""

from typing import Annotated

import msgspec

from shoal.runtime.control.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]
# (generation, sequence). A step can be redone, so the sequence alone would be ambiguous.
Name = tuple[int, int]
NO_COMMIT: Name = (0, 0)


class Commit(msgspec.Struct, frozen=True):
    """Its buffer holds the tensors' data, then their safetensors header, then the other objects.

    One that was read from storage has generation 0.
    """

    generation: int
    sequence: Size
    data_bytes: Size
    header_bytes: Size
    object_bytes: Size

    @property
    def name(self) -> Name:
        return self.generation, self.sequence

    @property
    def size(self) -> int:
        return self.data_bytes + self.header_bytes + self.object_bytes


class Source(msgspec.Struct, frozen=True):
    """Where a node serves its commit to the others."""

    address: str
    port: int
    public_key: bytes


class Reserve(Message, frozen=True):
    """Asks for the buffer that `writers` ranks will fill. They must agree on `layout`."""

    name: Name
    size: Size
    layout: int
    writers: int


class Written(Message, frozen=True):
    """A rank has copied its share. The node's first rank also describes the whole."""

    name: Name
    commit: Commit | None


class Newest(Message, frozen=True):
    or_snapshot: bool = False


class Obtain(Message, frozen=True):
    commit: Commit
    source: Source


class Held(Message, frozen=True):
    """Comes with the descriptor of `buffer`, if there is one."""

    commit: Commit | None = None
    buffer: int | None = None
    source: Source | None = None


class Denied(Message, frozen=True):
    """`error` is the name of the exception to raise."""

    error: str
    reason: str


VaultQuestion = Reserve | Written | Newest | Obtain
