"""Every message that the launcher, the daemons and the workers exchange."""

from typing import Literal

import msgspec

from shoal.runtime.control.ranks import RankTable

# Where a worker finds its daemon, and who it is there.
DAEMON_VARIABLE = "SHOAL_DAEMON"
RANK_VARIABLE = "SHOAL_RANK"


class Message(msgspec.Struct, frozen=True, tag=True):
    """Subclasses are tagged with their names, so that a union of them can be decoded."""


class Settings(msgspec.Struct, frozen=True):
    """How the job behaves. Times are in seconds, and zero turns a stall limit off."""

    grace_period: float = 5.0
    start_timeout: float = 30.0
    stall_warning: float = 60.0
    stall_limit: float = 0.0
    fusion_bytes: int | None = None


class Credentials(msgspec.Struct, frozen=True):
    """What a daemon needs to reach the coordinator."""

    endpoint: str
    server_key: bytes
    public_key: bytes
    secret_key: bytes


class Bootstrap(Message, frozen=True):
    """Sent on a daemon's standard input, where other users cannot read it.

    The command and environment are bytes, since neither need be valid text.
    """

    node: int
    credentials: Credentials
    settings: Settings
    command: list[bytes]
    environment: dict[bytes, bytes]


# From a daemon to the coordinator.


class Register(Message, frozen=True):
    """The daemon is ready. `free_port` is for scripts that use torch.distributed."""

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


Report = Register | Joined | Exited | Stalled


# From the coordinator to a daemon.


class Start(Message, frozen=True):
    table: RankTable
    master_address: str
    master_port: int


class Generation(Message, frozen=True):
    """Everyone has joined. The daemon passes this on to its workers with the shared memory."""

    number: int
    table: RankTable


class Refusal(Message, frozen=True):
    """This rank's `init()` cannot succeed. The daemon passes it on."""

    rank: int
    reason: str


class Signal(Message, frozen=True):
    """Signal the workers, and go on."""

    number: int


class Stop(Message, frozen=True):
    """Signal the workers, and kill those that outlast the grace period."""

    signal: int


class Finish(Message, frozen=True):
    """Clean up and exit."""


class Typed(Message, frozen=True):
    """The user's answer to a Prompt, empty at the end of input. The daemon passes it on."""

    rank: int
    line: bytes


Order = Start | Generation | Refusal | Signal | Stop | Finish | Typed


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


class Prompt(Message, frozen=True):
    """A debugger has printed `text` and wants a line. Also what the worker sends its daemon."""

    rank: int
    text: bytes


Display = Output | Notice | Prompt
