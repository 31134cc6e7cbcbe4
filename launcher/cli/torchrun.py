"""Says in Shoal's terms what a command line for torchrun asks for. All here raises ValueError."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shoal.launcher.cli.options import elastic_flags, torchrun_flags
from shoal.launcher.hosts import lists
from shoal.launcher.hosts.starters import is_this_machine
from shoal.launcher.output.torchrun_logs import LogSpec
from shoal.runtime.base import machine, settings
from shoal.runtime.base.programs import is_python
from shoal.runtime.membership.events import Limits
from shoal.runtime.protocol.stdio import Stream

_SHOALS_PLACES = ("num_proc", "hosts", "hostfile", "host_discovery_script", "join")
_PLACES = (
    *("nproc_per_node", "nnodes", "standalone", "node_rank", "master_addr", "master_port"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf"),
)
# torchrun's defaults.
_STATIC_PORT, _LAST_CALL, _GRACE_PERIOD = 29500, "30", "30"
_COUNT_ACCELERATORS = (
    "import torch; a = torch.accelerator; print(a.is_available() and a.device_count() or 0)"
)


@dataclass(frozen=True)
class Meeting:
    """Where the nodes meet, each of which runs a launcher of its own."""

    host: str
    port: int
    name: str
    # None in a rendezvous that numbers the nodes as they come.
    node_rank: int | None
    limits: Limits
    # Whether this launcher should try to run the coordinator, and whether no other one will.
    may_host: bool
    must_host: bool


def adopt(arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
    """Sets `is_torchrun`, and if so `num_proc`, settings, and for several nodes `meeting`."""
    ours = [name for name in _SHOALS_PLACES if getattr(arguments, name) is not None]
    if not ours:
        torchrun_flags.apply_variables(arguments, environment)
    theirs = [name for name in _PLACES if getattr(arguments, name) is not None]
    if ours and theirs:
        both = " and ".join(f"--{each[0].replace('_', '-')}" for each in (ours, theirs))
        raise ValueError(f"{both} are two ways to say where to run; use Shoal's or torchrun's")
    arguments.is_torchrun, arguments.meeting = bool(theirs), None
    if arguments.local_addr and not arguments.network_interface:
        arguments.network_interface = [_address_of(arguments.local_addr)]
    if not theirs:
        return
    arguments.num_proc = _count(arguments.nproc_per_node or 1)
    arguments.meeting = meeting = _meeting(arguments)
    grace_period = environment.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or _GRACE_PERIOD
    defaults = {"GRACE_PERIOD": grace_period}
    if name := meeting.name if meeting else arguments.rdzv_id:
        defaults["RUN_ID"] = name
    has_storage = "STATE_DIR" in arguments.variables or _is_set("STATE_DIR", environment)
    if meeting and meeting.limits.is_fixed and not has_storage:
        # It is elastic only in how its nodes meet.
        defaults |= {"MAX_RESTARTS": "0", "ATTACH": "0"}
    if meeting and has_storage and not (arguments.rdzv_id or arguments.key_file):
        raise ValueError("--state-dir needs --rdzv-id or --key-file, to tell this job from others")
    unset = {name: text for name, text in defaults.items() if not _is_set(name, environment)}
    arguments.variables = unset | arguments.variables


def interpreter_for(
    target: str, arguments: argparse.Namespace, environment: Mapping[str, str]
) -> list[str]:
    """What goes before the command, if it is a script or a module."""
    python = environment.get("PYTHON_EXEC") or sys.executable
    if arguments.run_path:
        return [python]
    if arguments.module and arguments.no_python:
        raise ValueError("--module and --no-python exclude each other")
    if arguments.module:
        return [python, "-m"]
    if arguments.no_python:
        return []
    if arguments.is_torchrun:
        is_script = target.endswith(".py") or (os.path.isfile(target) and not is_python(target))
        return [python] if is_script else []
    is_bare = target.endswith(".py") and not shutil.which(target, path=environment.get("PATH"))
    return [sys.executable] if is_bare else []


def log_spec(arguments: argparse.Namespace, run_id: str) -> LogSpec:
    redirects, tee, folder = arguments.redirects or {}, arguments.tee or {}, None
    filters: dict[Stream, list[bytes]] = {
        "stdout": arguments.duplicate_stdout_filters or [],
        "stderr": arguments.duplicate_stderr_filters or [],
    }
    is_wanted = any([*redirects.values(), *tee.values(), *filters.values()])
    if arguments.log_dir and not is_wanted:
        arguments.ignored = arguments.ignored | {"--log-dir": "it is for --redirects and --tee"}
    if is_wanted and arguments.log_dir != os.devnull:
        try:
            parent = Path(arguments.log_dir or tempfile.mkdtemp(prefix="torchelastic_"))
            parent.mkdir(parents=True, exist_ok=True)
            prefix = f"{run_id or 'none'}_".replace(os.sep, "_")
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        except OSError as error:
            raise ValueError(f"--log-dir: cannot make {error.filename}: {error.strerror}") from None
    return LogSpec(folder, redirects, tee, arguments.local_ranks_filter, filters)


def _meeting(arguments: argparse.Namespace) -> Meeting | None:
    fewest, most = arguments.nnodes or (1, 1)
    is_static = arguments.rdzv_backend != "c10d" and not arguments.standalone
    node_rank = (arguments.node_rank or 0) if is_static else None
    if node_rank and node_rank >= most:
        raise ValueError(f"--node-rank is {node_rank}, but --nnodes allows only 0 to {most - 1}")
    endpoint = (arguments.rdzv_endpoint or "").strip()
    has_no_port = endpoint.endswith(":0") if endpoint else is_static and arguments.master_port == 0
    if fewest > 1 and (arguments.standalone or has_no_port):
        raise ValueError(f"{fewest} nodes cannot meet with --standalone, or on port 0")
    if most == 1 or arguments.standalone or has_no_port:
        return None
    port = (arguments.master_port or _STATIC_PORT) if is_static else elastic_flags.DEFAULT_PORT
    flag = "--master-addr" if is_static and not endpoint else "--rdzv-endpoint"
    named = endpoint or (is_static and arguments.master_addr) or "localhost"
    host, port = lists.parse_endpoint(named, port, flag)
    options = dict(arguments.rdzv_conf or {})
    is_host = node_rank == 0 if is_static else _is_host(options.pop("is_host", None))
    limits = _limits(arguments, _seconds(options, "last_call_timeout", _LAST_CALL), is_static)
    if (key := "timeout" if is_static else "join_timeout") in options:
        arguments.variables = {"ELASTIC_TIMEOUT": str(_seconds(options, key))} | arguments.variables
    reason = "see --elastic-timeout and --heartbeat-timeout"
    arguments.ignored = arguments.ignored | {f"{key} in --rdzv-conf": reason for key in options}
    may_host = is_this_machine(host) if is_host is None else is_host
    name = arguments.rdzv_id or "none"
    return Meeting(host, port, name, node_rank, limits, may_host, bool(is_host))


def _limits(arguments: argparse.Namespace, last_call: float, is_numbered: bool) -> Limits:
    (fewest, most), min_np = arguments.nnodes, arguments.min_np
    # Then --nnodes says only how many start.
    may_shrink = fewest == most and min_np
    # Nodes may differ in size, so this one's says nothing of the others.
    start, minimum = elastic_flags.sizes(min_np or fewest, arguments)
    return Limits(
        *(minimum, start, arguments.max_np, arguments.max_np, arguments.reset_limit),
        is_open=True,
        is_alone=True,
        start_nodes=fewest,
        fewest_nodes=1 if may_shrink else fewest,
        most_nodes=most,
        is_numbered=is_numbered,
        is_fixed=fewest == most and not may_shrink,
        last_call=last_call,
    )


def _is_host(text: str | None) -> bool | None:
    if text is None:
        return None
    if text.lower() not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise ValueError(f"--rdzv-conf: is_host is {text!r}, not true or false")
    return text.lower()[0] in "1ty"


def _seconds(options: dict[str, str], key: str, default: str = "") -> float:
    try:
        return settings.non_negative(options.pop(key, default))
    except ValueError as error:
        raise ValueError(f"--rdzv-conf: {key}: {error}") from None


def _count(devices: int | str) -> int:
    if isinstance(devices, int):
        return devices
    if devices == "cpu":
        return machine.usable_cores()
    if count := machine.visible_gpus() or _other_accelerators():
        return count
    if devices != "auto":
        raise ValueError(f"--nproc-per-node {devices}: none is visible; give a number, or 'cpu'")
    return machine.usable_cores()


def _other_accelerators() -> int:
    """Only torch knows of AMD's, Intel's and the rest, and the launcher does not load it."""
    command = [sys.executable, "-P", "-c", _COUNT_ACCELERATORS]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        problem = result.stderr.strip().rpartition("\n")[2]
        raise ValueError(f"--nproc-per-node: cannot ask torch for its devices: {problem}")
    return int(result.stdout.split()[-1])


def _address_of(name: str) -> str:
    try:
        found = socket.getaddrinfo(name.strip("[]"), None)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--local-addr: cannot resolve {name}: {error}") from None
    return str(min(found, key=lambda each: each[0])[4][0])


def _is_set(variable: str, environment: Mapping[str, str]) -> bool:
    return any(environment.get(prefix + variable) for prefix in settings.PREFIXES)
