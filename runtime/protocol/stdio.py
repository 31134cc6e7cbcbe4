"""The messages between a daemon and its launcher, on the daemon's standard streams."""

import logging
from typing import Literal

from shoal.runtime.protocol.commits import Saved
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.wire import Message

# From the launcher to a daemon, on its standard input after the Bootstrap.


class Signal(Message, frozen=True):
    """Signal the workers, and go on."""

    number: int


class Answer(Message, frozen=True):
    """The reply to a Request, which the daemon passes on."""

    rank: int
    data: bytes


# From a daemon to the user's terminal, on its standard output. That path is apart from the control
# channel, so that a slow reader holds up the workers' output and nothing else.

Stream = Literal["stdout", "stderr"]


class Output(Message, frozen=True):
    """What a worker wrote. Empty data ends the stream."""

    rank: int
    stream: Stream
    data: bytes
    local_rank: int = 0
    restarts: int = 0


class Notice(Message, frozen=True):
    text: str
    level: int = logging.WARNING


class NodeLoss(Notice, frozen=True):
    """It never leaves the coordinator's process."""

    host: str = ""
    reason: str = ""
    # How long ago the node was last heard from, unless its end was seen.
    silence: float = 0.0


class Legacy(Message, frozen=True):
    """What an elastic job's daemon leaves behind, if there is a state directory."""

    generation: int
    saved: Saved | None
    # The steps that training had finished, or more if its workers were stopped without a word.
    finished: int
    is_finished_known: bool
    # Whether it was for this node alone to save them, and why it could not save its part.
    is_in_charge: bool
    problem: str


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
# A daemon that has joined a coordinator elsewhere ends with the JobResult for its own launcher.
Display = Output | Notice | Request | JobResult | Legacy
