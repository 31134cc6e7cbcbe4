"""What a job tells whoever watches it."""

import signal
from typing import Literal

import msgspec

from shoal.runtime.protocol.wire import Message

Cause = Literal["fault", "drain", "replacement", "resize"]

# Makes a worker dump its stacks. Scripts and schedulers use SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = signal.SIGRTMAX - 3


class Inspect(Message, frozen=True):
    """From the coordinator to a daemon, which answers with Vitals."""

    number: int
    with_waits: bool = False
    # The ranks whose Python stacks are wanted.
    stacks: tuple[int, ...] = ()
    # If so, those of all threads, and by a signal from a rank that does not answer.
    is_thorough: bool = False
    with_traffic: bool = False


class Delay(Message, frozen=True):
    """From a worker: how long it may keep the others waiting. 0 leaves that to the job."""

    seconds: float = 0.0
    # Tells one stretch from the next.
    number: int = 0


class RankVitals(msgspec.Struct, frozen=True):
    """Steps and waiting count from the generation's start, and CPU time from the process's."""

    rank: int
    pid: int
    steps: int
    waited_seconds: float
    cpu_seconds: float
    memory_bytes: int
    is_stopped: bool
    stack: str | None = None
    share: float | None = None
    delay: Delay = Delay()
    has_left: bool = False


class Vitals(Message, frozen=True):
    number: int
    host: str
    generation: int
    # On the node's own clock.
    time: float
    ranks: list[RankVitals]
    # Each has an identity, a description and the ranks that it lacks.
    waits: list[tuple[int, str, list[int]]]
    has_ended: bool = False
    # By the daemon since it started, if that was asked for.
    sent_bytes: int = 0


class WantStack(Message, frozen=True):
    """From a daemon to a member."""

    with_other_threads: bool = False


class Stack(Message, frozen=True):
    text: str


class Share(Message, frozen=True):
    """From a member to its daemon: the part of each global batch that it now gets."""

    fraction: float


class Fault(Message, frozen=True):
    """A worker or a connection is lost."""

    host: str
    reason: str
    # Seconds since its death was noticed.
    silence: float = 0.0


class Recovered(Message, frozen=True):
    """From rank 0, once training goes on in a new generation. Times are in seconds."""

    cause: Cause
    size: int
    regroup: float
    transfer: float
    restore: float
    # From the commit that it rolled back to until it left the last generation.
    rolled_back: float
    # The hosts that have been drained.
    drained: str = ""


def describe_cause(cause: str, drained: str) -> str:
    return f"a drain of {drained}" if cause == "drain" else f"a {cause}"


Sighting = Vitals | Fault | Recovered
