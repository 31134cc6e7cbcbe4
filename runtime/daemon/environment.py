"""The variables that a worker starts with."""

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from shoal.runtime.base.programs import compat_variables, travels
from shoal.runtime.base.ranks import Position
from shoal.runtime.base.settings import read_settings
from shoal.runtime.protocol.control import Program
from shoal.runtime.protocol.requests import DAEMON_VARIABLE, RANK_VARIABLE
from shoal.runtime.transport.beacon import local_addresses

if TYPE_CHECKING:
    from shoal.runtime.daemon.services import NodeServices

Variables = Mapping[str, object]


def localize(program: Program) -> Program:
    """Adapts what the launcher's machine describes to this one."""
    environment = dict(os.environb)
    environment |= {name: value for name, value in program.environment.items() if travels(name)}
    python = os.fsencode(sys.executable)
    command = program.command
    if python != program.python:
        environment[b"PATH"] = os.path.dirname(python) + b":" + os.environb.get(b"PATH", b"")
        command = [python, *command[1:]] if command[0] == program.python else command
    return msgspec.structs.replace(program, command=command, environment=environment)


def interface_variables(address: str) -> dict[str, str]:
    if interface := local_addresses().get(address):
        # Without "=", NCCL takes it as a prefix.
        return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return {}


def torchrun_variables(
    master: tuple[str, int], run_id: str, restarts: int, max_restarts: int
) -> dict[str, object]:
    """Rank 0 serves the store, so that no daemon has to load torch for it."""
    return {
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": restarts,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }


def worker_environment(
    program: Program,
    host: str,
    node: "NodeServices",
    position: Position,
    unless_set: Variables,
    always: Variables,
) -> dict[bytes, bytes]:
    given = {os.fsdecode(name): os.fsdecode(text) for name, text in program.environment.items()}
    rank, settings = position.rank, read_settings(given)
    unless_set = {
        "OMP_NUM_THREADS": (threads := max(1, node.cores // max(1, position.local_size))),
        "PJRT_NPROC": threads,
        "PYTHONUNBUFFERED": 1,
        "PYTHONFAULTHANDLER": 1,
        "PYTHONBREAKPOINT": "shoal.runtime.client.debugger.set_trace",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1,
        **unless_set,
    }
    always = {
        DAEMON_VARIABLE: node.workers_address,
        RANK_VARIABLE: rank,
        "HOROVOD_HOSTNAME": host,
        "HOROVOD_RANK": rank,
        "HOROVOD_SIZE": position.size,
        "HOROVOD_LOCAL_RANK": position.local_rank,
        "HOROVOD_LOCAL_SIZE": position.local_size,
        "HOROVOD_CROSS_RANK": position.cross_rank,
        "HOROVOD_CROSS_SIZE": position.cross_size,
        "RANK": rank,
        "WORLD_SIZE": position.size,
        "LOCAL_RANK": position.local_rank,
        "LOCAL_WORLD_SIZE": position.local_size,
        "GROUP_RANK": position.machine_rank,
        "GROUP_WORLD_SIZE": position.machine_size,
        "ROLE_NAME": settings.role,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": position.size,
        **always,
    }
    if settings.virtual_local_rank:
        always = {**always, "LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": _own_gpu(given, position)}
    return (
        _encoded(unless_set) | program.environment | _encoded({**compat_variables(given), **always})
    )


def _own_gpu(environment: Mapping[str, str], position: Position) -> object:
    """A rank for which none is left sees none."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return position.local_rank
    return "".join(listed.split(",")[position.local_rank : position.local_rank + 1]).strip()


def _encoded(variables: Variables) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(str(value)) for name, value in variables.items()}
