"""The messages that start a job, and those between its coordinator and its daemons."""

import signal

import msgspec

from shoal.runtime.base.ranks import RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.inspection import Cause, Inspect, Sighting
from shoal.runtime.protocol.wire import Message


class Contact(msgspec.Struct, frozen=True):
    """How others may reach a process. Whichever address answers with `token` is really it."""

    addresses: list[str]
    beacon_port: int
    token: bytes
    port: int
    public_key: bytes
    # The same for all nodes that share cores.
    machine: str
    # Where a daemon takes the other nodes' chunks.
    p2p_port: int = 0
    host: str = ""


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
    # From `--node-rank`.
    node_rank: int = 0


class JobResult(Message, frozen=True):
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


class RegisterDaemon(Message, frozen=True):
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


class RegisterWorker(Message, frozen=True):
    """A worker has called `init()`. Also what the worker itself sends its daemon."""

    rank: int
    # Its descriptor of the file to which it dumps its stacks.
    dump_file: int | None = None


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


class Fatal(Message, frozen=True):
    """The daemon cannot go on."""

    description: str


Report = RegisterDaemon | Ready | RegisterWorker | Exited | Stalled | Fatal | Sighting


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
    # Why it follows the last, and the hosts that were drained.
    cause: Cause = "resize"
    drained: str = ""


class Refusal(Message, frozen=True):
    """This rank's `init()` cannot succeed. The daemon passes it on."""

    rank: int
    reason: str


class Dismissal(Message, frozen=True):
    """From a daemon to a worker that wants to join: exit with this status instead."""

    status: int


class Regroup(Message, frozen=True):
    """From a daemon to a member: commit and leave this generation at the next step."""

    # If so, the node may be gone before then.
    is_urgent: bool = False


class Stop(Message, frozen=True):
    """Signal the workers, and kill those that outlast the grace period."""

    signal: int


class Finish(Message, frozen=True):
    """Clean up and exit."""


Order = Prepare | Start | Generation | Refusal | Stop | Finish | Inspect
