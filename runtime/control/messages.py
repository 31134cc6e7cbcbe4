"""The messages that the launcher, the daemons and the workers of every job exchange."""

import logging
import signal
from typing import Annotated, Literal

import msgspec

from shoal.runtime.commits.messages import Denied, Held, VaultQuestion
from shoal.runtime.control.inspection import Inspect, Recovered, Sighting, Stack, WantStack
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.control.settings import Settings
from shoal.runtime.control.wire import Message
from shoal.runtime.tables.messages import Opened, Shelved, TableQuestion

# Where a worker finds its daemon, and who it is there.
DAEMON_VARIABLE = "SHOAL_DAEMON"
RANK_VARIABLE = "SHOAL_RANK"
# Set in an elastic job: to "late" for a worker that starts once training has, and else to "1".
ELASTIC_VARIABLE = "SHOAL_ELASTIC"


class Contact(msgspec.Struct, frozen=True):
    """How others may reach a process. Whichever address answers with `token` is really it."""

    addresses: list[str]
    beacon_port: int
    token: bytes
    port: int
    public_key: bytes
    # The same for all nodes that share cores.
    machine: str
    # Where a daemon takes the other nodes' parcels.
    post_port: int = 0


class Credentials(msgspec.Struct, frozen=True):
    """What a daemon needs to reach the coordinator."""

    coordinator: Contact
    public_key: bytes
    secret_key: bytes


class Program(msgspec.Struct, frozen=True):
    """What the workers run. Bytes, since none of it need be valid text."""

    command: list[bytes]
    environment: dict[bytes, bytes]
    directory: bytes
    # The launcher's interpreter, which another machine may have elsewhere.
    python: bytes


class Bootstrap(Message, frozen=True):
    """Sent on a daemon's standard input, where other users cannot read it.

    A daemon that a worker starts, under another launcher, has no credentials and no program.
    """

    node: int
    nodes: int
    settings: Settings
    # Whether the whole job is on this machine, and so listens on loopback only.
    loopback: bool
    host: str = ""
    is_remote: bool = False
    credentials: Credentials | None = None
    program: Program | None = None
    # The slots of a node in an elastic job, and None in any other.
    capacity: int | None = None


class Outcome(Message, frozen=True):
    """How a job ends. `reason` is empty on success."""

    status: int
    reason: str = ""
    last_words: bytes = b""
    # If so, it ends only one node, which may join again as a new one.
    is_eviction: bool = False


def describe_exit(status: int) -> tuple[int, str]:
    """A shell's status for a process's, in which a signal is negative, and the same in words."""
    if status < 0:
        return 128 - status, f"was killed by {signal_name(-status)}"
    return status, f"exited with status {status}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


# From a daemon to the coordinator.


class Register(Message, frozen=True):
    """The daemon is up. It has a contact if the job has other nodes."""

    contact: Contact | None
    workers_address: str = ""


class Ready(Message, frozen=True):
    """The daemon can start workers.

    `reach` has the addresses at which it reached each node. `free_port` is for scripts that use
    torch.distributed.
    """

    reach: list[list[str]]
    free_port: int


class Joined(Message, frozen=True):
    """A worker has called `init()`. Also what the worker itself sends its daemon."""

    rank: int


class Exited(Message, frozen=True):
    """A worker has ended. A negative status is a signal.

    `culprit` is the rank whose leaving aborted the generation, if one did.
    """

    rank: int
    status: int
    last_words: bytes = b""
    culprit: int | None = None


class Stalled(Message, frozen=True):
    """A collective has waited past the stall limit."""

    description: str


Report = Register | Ready | Joined | Exited | Stalled | Sighting


# From the coordinator to a daemon.


class Prepare(Message, frozen=True):
    """Clear away any earlier attempt, try to reach these nodes, and report Ready."""

    contacts: list[Contact]


class Start(Message, frozen=True):
    table: RankTable
    # Each node's address, which all the others have reached.
    addresses: list[str]
    master_port: int = 0
    run_id: str = ""
    restarts: int = 0


class Generation(Message, frozen=True):
    """Everyone has joined. The daemon passes this on to its workers with the shared memory."""

    number: int
    table: RankTable
    # The daemon fills in its node's, and the worker's.
    address: str = ""
    rank: int = 0


class Refusal(Message, frozen=True):
    """This rank's `init()` cannot succeed. The daemon passes it on."""

    rank: int
    reason: str


class Dismissal(Message, frozen=True):
    """From a daemon to a worker that wants to join: exit with this status instead."""

    status: int


class Regroup(Message, frozen=True):
    """From a daemon to a member: commit and leave this generation at the next step."""


class Stop(Message, frozen=True):
    """Signal the workers, and kill those that outlast the grace period."""

    signal: int


class Finish(Message, frozen=True):
    """Clean up and exit."""


Order = Prepare | Start | Generation | Refusal | Stop | Finish | Inspect


# From the launcher to a daemon, on its standard input after the Bootstrap.


class Signal(Message, frozen=True):
    """Signal the workers, and go on."""

    number: int


class Answer(Message, frozen=True):
    """The reply to a Request, which the daemon passes on."""

    rank: int
    data: bytes


# Between an engine and its daemon. Engines find each other through a board that all nodes share.


class Post(Message, frozen=True):
    key: str
    value: bytes
    generation: int


class Lookup(Message, frozen=True):
    """Answered with the Post, once there is one."""

    key: str
    generation: int


class Allocate(Message, frozen=True):
    """A worker wants memory for a window. It lasts as long as the worker, or the generation."""

    size: Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
    outlasts_generation: bool


class Allocated(Message, frozen=True):
    """It comes with the descriptor of the node's commons."""

    offset: int


StageName = Literal["entered", "synced", "committed", "finished", "erred"]


class Stage(Message, frozen=True):
    """Where a worker is in `elastic.run`. A commit whose `mark` is new shows progress."""

    rank: int
    name: StageName
    mark: int = 0


# From a daemon to the user's terminal, on its standard output. That path is apart from the control
# channel, so that a slow reader holds up the workers' output and nothing else.

Stream = Literal["stdout", "stderr"]


class Output(Message, frozen=True):
    """What a worker wrote. Empty data ends the stream."""

    rank: int
    stream: Stream
    data: bytes


class Notice(Message, frozen=True):
    text: str
    level: int = logging.WARNING


class NodeLoss(Notice, frozen=True):
    """It never leaves the coordinator's process."""

    host: str = ""
    reason: str = ""
    # How long ago the node was last heard from, unless its end was seen.
    silence: float = 0.0


class Prompt(Message, frozen=True):
    """A debugger has printed `text` and wants a line, which is empty at the end of input."""

    rank: int
    text: bytes


class Fetch(Message, frozen=True):
    """A worker of `shoal.run` wants the next piece of its function, which is empty at the end."""

    rank: int
    offset: int


class Return(Message, frozen=True):
    """The next piece of that function's result. `final_rank` differs from `rank` after a resize."""

    rank: int
    final_rank: int
    offset: int
    data: bytes


# What a worker asks of the launcher. Each gets one Answer.
Request = Prompt | Fetch | Return
# All that passes on a worker's socket, in each direction.
Question = (
    Joined
    | Post
    | Lookup
    | Request
    | Stage
    | Notice
    | VaultQuestion
    | Allocate
    | TableQuestion
    | Stack
    | Recovered
)
Reply = (
    Generation
    | Refusal
    | Dismissal
    | Regroup
    | Post
    | Answer
    | Held
    | Denied
    | Allocated
    | Opened
    | Shelved
    | WantStack
)
# A daemon that has joined a coordinator elsewhere ends with the Outcome for its own launcher.
Display = Output | Notice | Request | Outcome
