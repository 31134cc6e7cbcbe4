"""What the daemons and the coordinator of an elastic job tell each other.

Each side sends all that it knows, not what has changed. So a lost message, or a coordinator that
has restarted, is put right by the next heartbeat.
"""

from typing import Literal

import msgspec

from shoal.runtime.protocol.commits import NO_COMMIT, Name, Saved
from shoal.runtime.protocol.control import Contact, JobResult
from shoal.runtime.protocol.inspection import Cause, Fault, Inspect, Recovered, Vitals
from shoal.runtime.protocol.wire import Message

# sysexits' "try again later", which schedulers can be told to requeue on.
UNFINISHED = 75
# Heartbeats in one timeout.
BEATS = 10

# A worker is "waiting" for a generation, is a "member" of one, or is "exiting" because it was
# dismissed. A member is "dying" from its death until its process has gone. A slot is "down" until
# its worker is replaced, and "done" once that has finished.
Phase = Literal["starting", "waiting", "member", "dying", "exiting", "down", "done"]
ALIVE: tuple[Phase, ...] = ("starting", "waiting", "member", "dying", "exiting")


class Worker(msgspec.Struct, frozen=True, array_like=True):
    """`slot` is its local rank, and `label` its rank at the start, which prefixes its output."""

    slot: int
    label: int
    phase: Phase
    # The generation in which it got the training state, or 0.
    has_state_since: int = 0
    # Whether its slot's last worker failed before it had joined.
    failed_start: bool = False


class Attempt(msgspec.Struct, frozen=True, omit_defaults=True):
    """A node's part in one start of all workers. It has none if `number` is 0."""

    number: int = 0
    size: int = 0
    first_rank: int = 0
    local_size: int = 0
    node: int = 0
    nodes: int = 0
    # Its own address and rank 0's, which are empty in an attempt of one node.
    address: str = ""
    master_address: str = ""
    master_port: int = 0
    run_id: str = ""
    restarts: int = 0
    max_restarts: int = 0
    # Why it follows the last.
    notice: str = ""

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.local_size)


class Status(Message, frozen=True):
    """A daemon's heartbeat. It is also sent whenever it changes."""

    host: str
    capacity: int
    contact: Contact
    workers: list[Worker] = []
    # The newest generation that it knows of. Its nodes are listed only on request.
    generation: int = 0
    members: list[int] = []
    is_broken: bool = False
    # The one that it was last given.
    address: str = ""
    commit: Name = NO_COMMIT
    # If that is sharded: the ranks whose parts the node has, and how many there are.
    parts: list[int] = []
    part_count: int = 0
    saved: Saved | None = None
    has_state_dir: bool = False
    # Whether it has imported what it needs to work with other nodes.
    has_engine: bool = False
    # Whether a worker has entered `elastic.run`.
    is_training: bool = False
    is_leaving: bool = False
    is_preempted: bool = False
    has_short_lease: bool = False
    # The addresses at which it reached the nodes that it was asked to probe.
    reached: dict[int, list[str]] = {}
    # The members that do not answer at their address, with the spare ones at which they do.
    unreachable: dict[int, list[str]] = {}
    # A failure in this generation; one that keeps a slot from starting; one that ends the job.
    failure: JobResult | None = None
    start_failure: JobResult | None = None
    fatal: JobResult | None = None
    # Whether `failure` came after another rank had left the generation.
    is_failure_secondary: bool = False
    # The attempt that its workers belong to, until they have all been stopped.
    attempt: Attempt = Attempt()
    # Where its first worker could serve torch's store in the next.
    free_port: int = 0
    # From `--node-rank`.
    node_rank: int = 0


class News(Message, frozen=True):
    """What no Status holds. It is sent on each heartbeat, until it has been Noted."""

    number: int
    sighting: Fault | Recovered


class Noted(Message, frozen=True):
    number: int


class Farewell(Message, frozen=True):
    """From `launch --join`: its daemon and workers have exited."""

    reason: str


class Directive(Message, frozen=True):
    """What the coordinator wants of a node."""

    heartbeat_timeout: float
    # The node stops if it hears nothing for this long. None is no limit.
    lease: float | None
    has_short_lease: bool = False
    # Whether it then only stops training, which is safe if no coordinator can follow this one.
    may_pause: bool = False
    # The label of each slot to keep a worker in.
    slots: dict[int, int] = {}
    job_size: int = 0
    # The slots of all nodes on this node's machine.
    nearby: int = 0
    has_peers: bool = False
    # If so, a new worker joins only when it enters `elastic.run`.
    is_training: bool = False
    # If not, the node runs this in place of `slots`, and stops the workers of any other.
    attempt: Attempt = Attempt()
    # The generation to end after its next step, and the one to end at once.
    regroup: int = 0
    abort: int = 0
    # The ranks of the latter that are to be killed.
    hung: tuple[int, ...] = ()
    probe: dict[int, Contact] = {}
    wants_members: bool = False
    # The node that wrote the snapshots is gone, so this one must until the next generation.
    saves: bool = False
    leave: bool = False
    # A worker has finished, so none is started and no generation forms.
    is_finishing: bool = False
    # The signal with which to stop the workers.
    stop: int = 0


class Seat(msgspec.Struct, frozen=True, array_like=True):
    """A node's part in a generation. Its slots are in the order of their ranks."""

    node: int
    slots: list[int]
    address: str
    beacon_port: int
    p2p_port: int
    tree_port: int
    host: str = ""
    # Its other addresses, for a member that cannot reach that one.
    spares: list[str] = []


class Formation(Message, frozen=True):
    """A generation. A restarted coordinator knows only the members, and sends no seats."""

    number: int
    members: list[int]
    seats: list[Seat] = []
    hub: Contact | None = None
    cause: Cause = "resize"
    drained: str = ""


class Release(Message, frozen=True):
    """Clean up and exit."""

    outcome: JobResult


ElasticReport = Status | Farewell | News | Vitals
ElasticOrder = Directive | Formation | Release | Inspect | Noted
