"""What goes into the elastic coordinator, and what comes out."""

from dataclasses import dataclass

from shoal.runtime.membership.fixed_coordinator import Signalled
from shoal.runtime.membership.health import Finding
from shoal.runtime.protocol.elastic import ElasticOrder, Status
from shoal.runtime.protocol.stdio import Notice


@dataclass(frozen=True)
class Limits:
    # Ranks needed to go on, and to start; the most that may be asked for; those asked for at first.
    minimum: int
    start: int
    maximum: int | None = None
    target: int | None = None
    resets: int | None = None
    # Whether hosts that are not known yet may come.
    is_open: bool = False
    # Whether the coordinator runs on its own.
    is_alone: bool = False
    # Whether an earlier coordinator of this job is known to have formed a generation.
    has_begun: bool = False
    is_one_machine: bool = False
    # Whether new nodes could resume from storage while old ones, cut off, train on.
    needs_lease: bool = False
    # The same limits in nodes, as torchrun gives them.
    start_nodes: int = 0
    fewest_nodes: int = 0
    most_nodes: int | None = None
    # Whether the nodes bring their own numbers, and whether the job needs every one of them.
    is_numbered: bool = False
    is_fixed: bool = False
    # The seconds to wait for further nodes after one has come, so that all start at once.
    last_call: float = 2.0

    def nodes_needed(self, is_first: bool) -> int:
        return max(self.fewest_nodes, self.start_nodes if is_first else 0)

    def shortfall(self, ranks: int, nodes: int, needed: int, is_first: bool = False) -> str:
        """What the job must wait for, if it has these and `needed` ranks are to train."""
        if nodes < (fewest := self.nodes_needed(is_first)):
            return f"{fewest} nodes; {nodes} can train"
        return f"{needed} workers; {ranks} can train" if ranks < needed else ""


@dataclass(frozen=True)
class Heard:
    node: int
    status: Status


@dataclass(frozen=True)
class Expected:
    """A daemon is being started, or its host's slots have changed, or it is listed again."""

    node: int
    host: str
    capacity: int


@dataclass(frozen=True)
class Lost:
    node: int
    reason: str
    # Whether its workers are known to be gone.
    has_exited: bool


@dataclass(frozen=True)
class Drain:
    node: int


@dataclass(frozen=True)
class Resize:
    size: int


@dataclass(frozen=True)
class Abandon:
    reason: str


Event = Heard | Expected | Lost | Drain | Resize | Abandon | Signalled | Finding


@dataclass(frozen=True)
class Send:
    node: int
    order: ElasticOrder


Action = Send | Notice
