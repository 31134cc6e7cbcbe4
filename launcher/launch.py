"""Run a command as a distributed job, one copy for each rank."""

import argparse
import dataclasses
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from shoal.launcher import mpirun, slurm
from shoal.launcher.job import run_job
from shoal.launcher.options import compatibility, flags, hosts
from shoal.launcher.options.config_file import config_flags
from shoal.launcher.options.hosts import Host
from shoal.launcher.options.values import PerHost
from shoal.launcher.spec import JobSpec, OutputSpec
from shoal.launcher.starters import SshOptions, starters_for, through_slurm
from shoal.runtime import _core
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.control.settings import Settings, read_settings

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")

add_arguments = flags.add_flags


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.check_build:
        return _print_engines()
    if slurm.is_spare_task(os.environ) and not (arguments.hosts or arguments.hostfile):
        return 0
    try:
        spec = _job_spec(_with_config_file(parser, arguments))
    except ValueError as error:
        parser.error(str(error))
    return run_job(spec)


def _with_config_file(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace
) -> argparse.Namespace:
    if arguments.config_file:
        words = config_flags(arguments.config_file, parser._option_string_actions)
        configured = parser.parse_args(words)
        arguments.variables = configured.variables | arguments.variables
        arguments.ignored = configured.ignored | arguments.ignored
    return arguments


def _job_spec(arguments: argparse.Namespace) -> JobSpec:
    if arguments.host_discovery_script:
        raise ValueError("--host-discovery-script is not supported; list the hosts with -H")
    command, environment = _split_command(arguments.command)
    environment |= _flag_variables(arguments)
    settings = read_settings(environment)
    listed = _listed_hosts(arguments)
    allocated = [] if listed else slurm.allocated_hosts(os.environ, arguments.num_proc is None)
    placed = _place(listed or allocated, arguments)
    table = RankTable.filling([count for _, count in placed])
    ssh = SshOptions(arguments.ssh_port, arguments.ssh_identity_file, settings.start_timeout)
    output = _output_spec(arguments, table.size)
    _print_notices(arguments, settings)
    if settings.engine == "mpi":
        _become_mpirun(arguments, command, environment, placed, ssh)
    if allocated and slurm.needs_srun(os.environ, allocated):
        starters = [through_slurm(host.name) for host, _ in placed]
    else:
        starters = starters_for([host for host, _ in placed], ssh)
    for starter in starters:
        if not shutil.which(starter.command[0]):
            raise ValueError(f"{starter.host} needs {starter.command[0]}, which is not installed")
    return JobSpec(command, environment, starters, table, settings, output, arguments.run_folder)


def _flag_variables(arguments: argparse.Namespace) -> dict[str, str]:
    tuned = dict(arguments.variables)
    if arguments.network_interface:
        tuned["GLOO_IFACE"] = ",".join(arguments.network_interface)
    variables = {f"SHOAL_{name}": value for name, value in tuned.items()}
    return variables | ({"NCCL_IB_DISABLE": "1"} if arguments.tcp else {})


def _listed_hosts(arguments: argparse.Namespace) -> list[Host]:
    if arguments.hostfile is not None:
        return hosts.read_hostfile(arguments.hostfile)
    return [] if arguments.hosts is None else hosts.parse_host_list(arguments.hosts)


def _place(available: list[Host], arguments: argparse.Namespace) -> list[tuple[Host, int]]:
    ranks, per_host = arguments.num_proc, arguments.slots_per_host
    if ranks is None and not available:
        raise ValueError("give the number of ranks with -np, or the hosts with -H")
    if isinstance(ranks, PerHost):
        ranks, per_host = None, ranks
    available = [
        dataclasses.replace(host, slots=per_host) if host.slots is None else host
        for host in available or [Host("localhost")]
    ]
    placed = hosts.place_ranks(available, ranks)
    for host, count in placed:
        if count > _core.MAX_LOCAL_RANKS:
            raise ValueError(
                f"{host.name} would get {count}, but holds at most {_core.MAX_LOCAL_RANKS} ranks"
            )
    return placed


def _output_spec(arguments: argparse.Namespace, size: int) -> OutputSpec:
    shown = arguments.show_ranks or [range(size)]
    if (highest := max(ranks[-1] for ranks in shown)) >= size:
        raise ValueError(f"--show-ranks names rank {highest}, but the last rank is {size - 1}")
    folder = Path(arguments.output_filename) if arguments.output_filename else None
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot make {folder}: {error.strerror}") from None
    return OutputSpec(frozenset().union(*shown), arguments.prefix_output_with_timestamp, folder)


def _print_notices(arguments: argparse.Namespace, settings: Settings) -> None:
    if settings.engine == "mpi":
        unused = {"--show-ranks": arguments.show_ranks, "--max-restarts": settings.max_restarts}
        unused["--output-filename"] = arguments.output_filename
        unused["--prefix-output-with-timestamp"] = arguments.prefix_output_with_timestamp
        reason = "mpirun runs this job; see --mpi-args"
    else:
        unused = {"--mpi-args": arguments.mpi_args, "--prefix": arguments.prefix}
        reason = "it is for --mpi"
    arguments.ignored = arguments.ignored | {flag: reason for flag in unused if unused[flag]}
    if settings.log_level <= logging.WARNING:
        for notice in compatibility.notices(arguments):
            print(f"shoal: {notice}", file=sys.stderr)


def _become_mpirun(
    arguments: argparse.Namespace,
    command: list[str],
    environment: dict[str, str],
    placed: list[tuple[Host, int]],
    ssh: SshOptions,
) -> NoReturn:
    if reason := mpirun.why_unavailable():
        raise ValueError(f"cannot use MPI: {reason}")
    environment = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | environment
    interfaces = read_settings(environment).interfaces
    words = mpirun.command_for(placed, environment, ssh, interfaces, arguments.mpi_args or [])
    words += ["--prefix", arguments.prefix] if arguments.prefix else []
    os.execve(words[0], [*words, *command], environment)


def _split_command(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Reads leading VARIABLE=value words as a shell does."""
    command = words[1:] if words[:1] == ["--"] else list(words)
    environment = dict(os.environ)
    while command and _ASSIGNMENT.match(command[0]):
        name, _, value = command.pop(0).partition("=")
        environment[name] = value
    if not command:
        raise ValueError("give the command to run, such as: launch -np 4 python train.py")
    # torchrun takes a bare script, and its users will type one.
    if command[0].endswith(".py") and not shutil.which(command[0], path=environment.get("PATH")):
        command.insert(0, sys.executable)
    return command, environment


def _print_engines() -> int:
    """Asks a subprocess, since the launcher does not import torch."""
    ask = "import torch.distributed as d; print(d.is_gloo_available(), d.is_nccl_available())"
    answer = subprocess.run([sys.executable, "-P", "-c", ask], capture_output=True, check=False)
    gloo, nccl = answer.stdout.split()[-2:] or (b"", b"")
    engines = {
        "Gloo": gloo == b"True",
        "MPI": not mpirun.why_unavailable(),
        "NCCL": nccl == b"True",
    }
    for name, available in engines.items():
        print(f"[{'X' if available else ' '}] {name}")
    print(f"Kernels: {_core.INSTRUCTION_SET}")
    return 0
