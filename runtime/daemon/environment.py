"""The variables that a worker starts with."""

import os

from shoal.runtime.control.messages import DAEMON_VARIABLE, RANK_VARIABLE, Start


def worker_environment(
    inherited: dict[bytes, bytes], start: Start, rank: int, daemon_address: str, cores: int
) -> dict[bytes, bytes]:
    position = start.table.position(rank)
    unless_set = {
        "OMP_NUM_THREADS": max(1, cores // position.local_size),
        "PYTHONUNBUFFERED": 1,
        "PYTHONFAULTHANDLER": 1,
        "PYTHONBREAKPOINT": "shoal.runtime.client.debugger.set_trace",
    }
    always = {
        DAEMON_VARIABLE: daemon_address,
        RANK_VARIABLE: rank,
        "HOROVOD_HOSTNAME": "localhost",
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
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": position.size,
        "MASTER_ADDR": start.master_address,
        "MASTER_PORT": start.master_port,
    }
    return _encoded(unless_set) | inherited | _encoded(always)


def _encoded(variables: dict[str, object]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(str(value)) for name, value in variables.items()}
