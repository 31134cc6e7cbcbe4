"""Takes a job's nodes from the Slurm allocation that `launch` runs in."""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from shoal.launcher.hosts.lists import Host
from shoal.runtime.base.slurm import expand_counts, expand_hosts, is_task_of_srun
from shoal.runtime.protocol.requests import DAEMON_VARIABLE

# What srun needs to find the allocation. Other variables would be read as its options.
_KEPT = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME")


@dataclass(frozen=True)
class Gpus:
    counts: dict[str, int]
    # A step repeats its job's request. One for each task, say, would get a daemon a single GPU.
    are_per_node: bool

    def to_ask_for(self, host: str) -> int:
        return 0 if self.are_per_node else self.counts.get(host, 0)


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


def allocated_gpus(environment: Mapping[str, str], timeout: float) -> Gpus:
    job = environment.get("SLURM_JOB_ID", "")
    command = ["scontrol", "--details", "--oneliner", "show", "job", job]
    try:
        output = subprocess.check_output(
            command, stderr=subprocess.STDOUT, errors="replace", timeout=timeout
        )
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "output", None) or error).strip()
        print(f"shoal: cannot ask scontrol for the job's GPUs: {reason}", file=sys.stderr)
        return Gpus({}, are_per_node=True)
    # The id of one task of an array stands for all of them.
    return read_gpus("".join(re.findall(rf"^JobId={job} .*", output, re.MULTILINE)))


def read_gpus(description: str) -> Gpus:
    """From parts such as "Nodes=n[1-2] CPU_IDs=0-7 Mem=9 GRES=gpu:a100:2(IDX:0-1)"."""
    counts: dict[str, int] = {}
    for names, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\S+ GRES=(\S*)", description):
        each_type = re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", resources)
        counts |= dict.fromkeys(expand_hosts(names), sum(map(int, each_type)))
    return Gpus(
        counts, are_per_node=not re.search(r" TresPer(Job|Socket|Task)=\S*gpu", description)
    )


def srun_environment(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in _KEPT or not name.startswith(("SLURM_", "SRUN_"))
    }


def _is_step(environment: Mapping[str, str]) -> bool:
    # A worker's own subprocesses inherit its step's variables.
    return DAEMON_VARIABLE not in environment and is_task_of_srun(environment)
