"""Runs the benchmark's workers under each system's own launcher."""

import dataclasses
import json
import os
import re
import subprocess
from dataclasses import dataclass

from shoal.launcher.base import values
from shoal.launcher.cli.bench.cases import LACKING, Case
from shoal.launcher.hosts import mpirun
from shoal.runtime.base.programs import LAUNCH, module_command

NAMES = {"shoal": "Shoal", "gloo": "Gloo", "mpi": "Open MPI", "nccl": "NCCL"}

_TCP = "--mca pml ob1 --mca btl"
_RESULT = re.compile(r"samples: (\[.*\])")


class BenchmarkError(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    ranks: int
    hosts: str | None
    device: str
    seconds: float
    # Further ones for `launch`.
    flags: tuple[str, ...] = ()
    worker: str = "shoal._bench"


def why_unavailable(system: str, setup: Setup) -> str | None:
    if (system == "nccl") != (setup.device == "cuda"):
        return f"it does not take {setup.device} tensors here"
    if system != "mpi":
        return None
    if _is_logical(setup) and len(_hosts(setup)) < setup.ranks:
        return "it cannot keep shared memory to each logical node, so give each one rank"
    return mpirun.why_unavailable()


def measure(system: str, cases: list[Case], setup: Setup) -> dict[Case, list[float]]:
    """Samples of the seconds per call, for the cases that the system has."""
    cases = [case for case in cases if case.operation not in LACKING.get(system, ())]
    if not cases:
        return {}
    described = [dataclasses.asdict(case) for case in cases]
    request = json.dumps({"cases": described, "seconds": setup.seconds, "device": setup.device})
    output = run(system, setup, [setup.worker, system, request])
    return dict(zip(cases, map(json.loads, _RESULT.findall(output)), strict=True))


def run(system: str, setup: Setup, module_and_arguments: list[str]) -> str:
    """Returns what the ranks print."""
    with subprocess.Popen(
        [*_launcher(system, setup), *module_command(*module_and_arguments)],
        env=dict(os.environ) | {"OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate()
        finally:
            job.terminate()
    if job.returncode != 0:
        raise BenchmarkError(f"the {NAMES[system]} run failed with status {job.returncode}")
    return output


def _launcher(system: str, setup: Setup) -> list[str]:
    if system == "mpi" and (not setup.hosts or _is_logical(setup)):
        over_loopback = f"{_TCP} tcp,self --mca btl_tcp_if_include lo" if setup.hosts else ""
        return [*mpirun.local_command(setup.ranks), *over_loopback.split()]
    flags = [f"--hosts={setup.hosts}"] if setup.hosts else []
    flags += ["--mpi", f"--mpi-args={_TCP} tcp,sm,self"] if system == "mpi" else []
    return [*LAUNCH, "-np", str(setup.ranks), *flags, *setup.flags]


def _hosts(setup: Setup) -> list[str]:
    return values.comma_list(setup.hosts) if setup.hosts else []


def _is_logical(setup: Setup) -> bool:
    return bool(setup.hosts) and all(host.startswith("127.") for host in _hosts(setup))
