"""The messages between a worker and its daemon."""

from typing import Annotated, Literal

import msgspec

from shoal.runtime.protocol.commits import CommitRequest, Denied, Held
from shoal.runtime.protocol.control import Dismissal, Generation, Refusal, RegisterWorker, Regroup
from shoal.runtime.protocol.inspection import Delay, Recovered, Share, Stack, WantStack
from shoal.runtime.protocol.stdio import Answer, Notice, Request
from shoal.runtime.protocol.tables import Opened, ShardListing, TableRequest
from shoal.runtime.protocol.wire import Message

# Where a worker finds its daemon, and who it is there.
DAEMON_VARIABLE = "SHOAL_DAEMON"
RANK_VARIABLE = "SHOAL_RANK"
# Set in an elastic job: to "late" for a worker that starts once training has, and else to "1".
ELASTIC_VARIABLE = "SHOAL_ELASTIC"


# From an engine. Engines find each other through a key-value store that all nodes share.


class Set(Message, frozen=True):
    key: str
    value: bytes
    generation: int


class Lookup(Message, frozen=True):
    """Answered with the Set, once there is one."""

    key: str
    generation: int


class EngineFailed(Message, frozen=True):
    """A worker's engine is in trouble. `lost` are the ranks whose connections have broken."""

    lost: list[int]
    reason: str
    # If not, its transfer may not need those connections.
    has_stopped: bool
    generation: int


class Allocate(Message, frozen=True):
    """A worker wants memory for a window. It lasts as long as the worker, or the generation."""

    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
    outlasts_generation: bool


class Allocated(Message, frozen=True):
    """It comes with the descriptor of the node's arena."""

    offset: int


StageName = Literal["entered", "synced", "committed", "stopping", "finished", "erred"]


class Stage(Message, frozen=True):
    """Where a worker is in `elastic.run`.

    A commit whose `mark` is new shows progress. When "stopping", that is the steps it has finished.
    """

    rank: int
    name: StageName
    mark: int = 0


class Announcement(Message, frozen=True):
    """For the event log, and in words for the user. It has no reply, so training need not wait."""

    recovered: Recovered
    text: str


# All that passes on a worker's socket, in each direction.
WorkerRequest = (
    RegisterWorker
    | Set
    | Lookup
    | EngineFailed
    | Request
    | Stage
    | Notice
    | CommitRequest
    | Allocate
    | TableRequest
    | Stack
    | Share
    | Delay
    | Announcement
)
Reply = (
    Generation
    | Refusal
    | Dismissal
    | Regroup
    | Set
    | Answer
    | Held
    | Denied
    | Allocated
    | Opened
    | ShardListing
    | WantStack
)
