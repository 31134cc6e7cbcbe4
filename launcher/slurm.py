"""Takes a job's nodes from the Slurm allocation that `launch` runs in."""

from collections.abc import Mapping

from shoal.launcher.options.hosts import Host
from shoal.runtime.control.questions import DAEMON_VARIABLE
from shoal.runtime.control.slurm import expand_counts, expand_hosts

# What srun needs to find the allocation. Other variables would be read as its options.
_KEPT = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME")


def is_spare_task(environment: Mapping[str, str]) -> bool:
    """`srun launch` starts one launcher for each task, and only the first has anything to do."""
    return _is_step(environment) and environment.get("SLURM_PROCID", "0") != "0"


def allocated_hosts(environment: Mapping[str, str], with_slots: bool) -> list[Host]:
    """Empty outside Slurm. A host's slots are its tasks."""
    in_step = _is_step(environment)
    names = environment.get("SLURM_STEP_NODELIST" if in_step else "SLURM_JOB_NODELIST", "")
    tasks = environment.get("SLURM_STEP_TASKS_PER_NODE" if in_step else "SLURM_TASKS_PER_NODE", "")
    hosts, counts = expand_hosts(names), expand_counts(tasks)
    if with_slots and len(counts) == len(hosts):
        return list(map(Host, hosts, counts))
    return list(map(Host, hosts))


def needs_srun(environment: Mapping[str, str], hosts: list[Host]) -> bool:
    """A lone launcher on the allocation's only node already holds all of it."""
    if len(hosts) > 1 or hosts[0].name != environment.get("SLURMD_NODENAME"):
        return True
    return _is_step(environment) and environment["SLURM_STEP_NUM_TASKS"] != "1"


def srun_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in _KEPT or not name.startswith(("SLURM_", "SRUN_"))
    }


def _is_step(environment: Mapping[str, str]) -> bool:
    # A worker's own subprocesses inherit its step's variables.
    return "SLURM_STEP_NUM_TASKS" in environment and DAEMON_VARIABLE not in environment
