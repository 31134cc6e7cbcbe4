"""What a worker asks of its node's in-memory checkpoints. Each request gets `Held` or `Denied`."""

from typing import Annotated

import msgspec

from shoal.runtime.protocol.wire import Message

Size = Annotated[int, msgspec.Meta(ge=0)]
# (generation, sequence). A step can be redone, so the sequence alone would be ambiguous.
Name = tuple[int, int]
NO_COMMIT: Name = (0, 0)


class Part(msgspec.Struct, frozen=True):
    """One rank's shards, as a safetensors file in the commit's buffer."""

    owner: Size
    offset: Size
    size: Size
    is_copy: bool = False


class Commit(msgspec.Struct, frozen=True):
    """Its buffer holds the tensors' data, then their safetensors header, then the other objects.

    One that was read from storage has generation 0. If the state is sharded, some of the job's
    `part_count` parts follow. Then each node writes its own to a snapshot, so the ranks choose the
    commits for that, and give them a `snapshot_id`.
    """

    generation: int
    sequence: Size
    data_bytes: Size
    header_bytes: Size
    object_bytes: Size
    part_count: Size = 0
    parts: tuple[Part, ...] = ()
    # The tables have so many shards. These lie in this node's shard store, its own first.
    shard_count: Size = 0
    shards: tuple[tuple[int, int], ...] = ()
    snapshot_id: Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{8})?$")] = ""
    # The steps that training had finished. A snapshot may not say.
    step: Size | None = None

    @property
    def name(self) -> Name:
        return self.generation, self.sequence

    @property
    def size(self) -> int:
        """Without the parts."""
        return self.data_bytes + self.header_bytes + self.object_bytes


class Saved(msgspec.Struct, frozen=True):
    """A snapshot that is whole in storage. `time` is when it was written, since the epoch."""

    sequence: Size
    step: Size | None
    time: float
    location: str

    def __str__(self) -> str:
        return f"{describe_progress(self.sequence, self.step)} is saved in {self.location}"


def describe_progress(sequence: int, step: int | None) -> str:
    """A script that never calls `step_done()` has only commits to count."""
    return f"step {step}" if step else f"commit {sequence}"


class Export(msgspec.Struct, frozen=True):
    """What `shoal export` asks of the process that does the work."""

    source: str
    output: str
    attribute: str
    step: int | None
    keeps_prefixes: bool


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
    pass


class Hurry(Message, frozen=True):
    """From a worker that has SIGTERM and no `launch`: save each commit at once, and say so."""


class Load(Message, frozen=True):
    """Replaces the node's commits by the newest snapshot, or the newest before a sequence number.

    Each of `nodes` reads its share of the parts.
    """

    node: Size
    nodes: Size
    before: int | None = None


class Revert(Message, frozen=True):
    """Drops the newest commit, which is not whole on other nodes, for the one before it."""

    name: Name


class Obtain(Message, frozen=True):
    commit: Commit
    source: Source
    # If not, it is answered at once, and given up at the next request or at any trouble.
    waits: bool = True


class Held(Message, frozen=True):
    """Comes with the descriptor of `buffer`, if there is one."""

    commit: Commit | None = None
    buffer: int | None = None
    source: Source | None = None
    previous: Commit | None = None
    is_leaving: bool = False
    # Whether a snapshot of the next commit would be written at once, or must be.
    may_save: bool = False
    must_save: bool = False


class Denied(Message, frozen=True):
    """`error` is the name of the exception to raise."""

    error: str
    reason: str


CommitRequest = Reserve | Written | Newest | Obtain | Load | Revert | Hurry


def aligned(offset: int) -> int:
    """Where a part may begin."""
    return offset + -offset % 64
