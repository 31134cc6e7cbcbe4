"""How a job behaves, and the environment variables that say so.

Each variable may have any of three prefixes. The launcher's flags work by setting variables, so a
job under another launcher is configured the same way.
"""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import msgspec

from shoal.runtime.base.location import checked_location

PREFIXES = ("SHOAL_", "HOROVOD_", "BLUEFOG_")

# What moves host tensors between nodes. With "gloo" the daemons do; with the others, the workers.
EngineName = Literal["gloo", "mpi", "gloo-workers"]

_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(
    ["0", "false", "no", "off"], False
)


class Settings(msgspec.Struct, frozen=True):
    """Times are in seconds, and zero turns a limit on stalls or hangs off."""

    grace_period: float = 5.0
    start_timeout: float = 30.0
    stall_warning: float = 60.0
    stall_limit: float = 0.0
    hang_timeout: float = 1800.0
    fusion_bytes: int = 64 << 20
    # None is 0 in a job of fixed size, and in an elastic one leaves the choice to Shoal.
    max_restarts: int | None = None
    # Whether such restarts are forked from a process that has imported the script's libraries.
    warm_restarts: bool = True
    # What workers find in TORCHELASTIC_RUN_ID. Empty is a random one.
    run_id: str = ""
    role: str = "default"
    # If so, each worker sees only its own GPU, and LOCAL_RANK is 0.
    virtual_local_rank: bool = False
    log_level: int = logging.WARNING
    # Empty means any.
    interfaces: tuple[str, ...] = ()
    # None leaves the choice to Shoal.
    engine: EngineName | None = None
    gpu_through_host: bool = False
    # If set, this many consecutive ranks count as a machine, wherever they run.
    ranks_per_machine: int = 0
    heartbeat_timeout: float = 5.0
    elastic_timeout: float = 600.0
    commit_interval: float = 10.0
    # Bytes for all of a node's commits. Zero is whatever memory is available.
    commit_memory: int = 0
    state_dir: str = ""
    keep_snapshots: int = 2
    # By which the job's nodes know its claim to the state directory.
    job_id: str = ""
    # The cloud to ask about preemption, and an address to use in place of its own.
    preemption_notice: str = ""
    preemption_endpoint: str = ""
    # The modules that workers are forked with.
    preload: tuple[str, ...] = ()
    # Each rank writes a trace to this, followed by its number and ".json".
    timeline: str = ""
    # Or rank 0 alone writes this file, as in Horovod.
    timeline_file: str = ""
    timeline_marks_cycles: bool = False
    compat: bool = False
    # Whether frameworks that own the training loop are adapted without being asked.
    attach: bool = True

    @property
    def is_on_loopback(self) -> bool:
        return self.interfaces == ("lo",)


def non_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1e15:
        raise ValueError(f"{text!r} is not a number of zero or more")
    return value


def _positive(text: str) -> float:
    if value := non_negative(text):
        return value
    raise ValueError("it must be above zero")


def _one_of(choices: Mapping[str, object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


_engine = _one_of({name: name for name in get_args(EngineName)})
_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "GRACE_PERIOD": ("grace_period", non_negative),
    "START_TIMEOUT": ("start_timeout", _positive),
    "STALL_CHECK_TIME_SECONDS": ("stall_warning", non_negative),
    "STALL_SHUTDOWN_TIME_SECONDS": ("stall_limit", non_negative),
    "HANG_TIMEOUT": ("hang_timeout", non_negative),
    "STALL_CHECK_DISABLE": ("no_stall_check", _one_of(_SWITCHES)),
    "FUSION_THRESHOLD": ("fusion_bytes", lambda text: int(non_negative(text))),
    "MAX_RESTARTS": ("max_restarts", lambda text: int(non_negative(text))),
    "WARM_RESTARTS": ("warm_restarts", _one_of(_SWITCHES)),
    "RUN_ID": ("run_id", str),
    "ROLE": ("role", str),
    "VIRTUAL_LOCAL_RANK": ("virtual_local_rank", _one_of(_SWITCHES)),
    "LOG_LEVEL": ("log_level", _one_of(_LEVELS)),
    "GLOO_IFACE": ("interfaces", _words),
    "CPU_OPERATIONS": ("engine", _engine),
    "ENGINE": ("engine", _engine),
    "OPS_ON_CPU": ("gpu_through_host", _one_of(_SWITCHES)),
    "NODES_PER_MACHINE": ("ranks_per_machine", lambda text: math.ceil(_positive(text))),
    "HEARTBEAT_TIMEOUT": ("heartbeat_timeout", _positive),
    "ELASTIC_TIMEOUT": ("elastic_timeout", _positive),
    "COMMIT_INTERVAL": ("commit_interval", non_negative),
    "COMMIT_MEMORY_MB": ("commit_memory", lambda text: int(_positive(text) * 2**20)),
    "STATE_DIR": ("state_dir", checked_location),
    "JOB_ID": ("job_id", str),
    "KEEP_SNAPSHOTS": ("keep_snapshots", lambda text: math.ceil(_positive(text))),
    "PREEMPTION_NOTICE": ("preemption_notice", _one_of({c: c for c in ("aws", "gcp", "azure")})),
    "PREEMPTION_ENDPOINT": ("preemption_endpoint", str),
    "PRELOAD": ("preload", _words),
    "ATTACH": ("attach", _one_of(_SWITCHES)),
    "COMPAT": ("compat", _one_of(_SWITCHES)),
    "TIMELINE_MARK_CYCLES": ("timeline_marks_cycles", _one_of(_SWITCHES)),
    "TIMELINE": ("timeline", str),
}


def read_settings(environment: Mapping[str, str]) -> Settings:
    """Raises ValueError that names the variable. An empty one counts as unset.

    But for the state directory: to go on without it would lose the job's work.
    """
    fields = {}
    for prefix in reversed(PREFIXES):
        for suffix, (field, parse) in _VARIABLES.items():
            if prefix + suffix == "HOROVOD_TIMELINE":
                field = "timeline_file"
            text = environment.get(prefix + suffix, "").strip()
            if text or (field == "state_dir" and prefix + suffix in environment):
                try:
                    fields[field] = parse(text)
                except ValueError as error:
                    raise ValueError(f"{prefix}{suffix}: {error}") from None
    if fields.pop("no_stall_check", False):
        fields |= {"stall_warning": 0.0, "stall_limit": 0.0}
    if "stall_limit" in fields:  # The user has said how long a wait may last.
        fields.setdefault("hang_timeout", 0.0)
    if fields.get("timeline", "").endswith(".json"):
        fields["timeline_file"] = fields.pop("timeline")
    return Settings(**fields)
