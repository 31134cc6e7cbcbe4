"""Run a command as a distributed job, one copy for each rank."""

import argparse
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from shoal.launcher.cli import torchrun
from shoal.launcher.cli.doctor import facts
from shoal.launcher.cli.options import flags, watch_flags
from shoal.launcher.cli.options.config_file import apply_config
from shoal.launcher.cli.options.notices import print_notices
from shoal.launcher.cli.options.state_dir import storage_variables
from shoal.launcher.cli.placement import Placement
from shoal.launcher.hosts import mpirun, slurm
from shoal.launcher.hosts.lists import Host
from shoal.launcher.hosts.starters import SshOptions
from shoal.launcher.jobs.job import Job, run_job
from shoal.launcher.jobs.spec import JobSpec
from shoal.launcher.output.screen import OutputSpec
from shoal.launcher.watch.observatory import WatchSpec
from shoal.runtime.base.programs import compat_variables, split_python_command
from shoal.runtime.base.ranks import MAX_RANKS
from shoal.runtime.base.settings import Settings, read_settings

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")

add_arguments = flags.add_flags


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.check_build:
        return _print_engines()
    try:
        torchrun.adopt(arguments, os.environ)
        has_hosts = arguments.hosts or arguments.hostfile or arguments.join or arguments.is_torchrun
        if slurm.is_spare_task(os.environ) and not has_hosts:
            return 0
        make_job = _prepare(arguments)
    except ValueError as error:
        parser.error(str(error))
    return run_job(make_job)


def _prepare(arguments: argparse.Namespace) -> Callable[[], Job]:
    origins = apply_config(arguments) if arguments.config_file else {}
    command, environment = _split_command(arguments)
    if arguments.network_interface:
        arguments.variables = arguments.variables | {
            "GLOO_IFACE": ",".join(arguments.network_interface)
        }
    environment |= flags.variables_of(arguments) | (
        {"NCCL_IB_DISABLE": "1"} if arguments.tcp else {}
    )
    environment |= storage_variables(environment, arguments)
    settings = read_settings(environment)
    placement = Placement(arguments, settings)
    if "TIMELINE" in arguments.variables and placement.is_first_node_here():
        _check_timeline(settings, origins.get("TIMELINE", "--timeline-filename"))
    if settings.engine == "mpi":
        if placement.may_resize:
            raise ValueError("MPI cannot resize a job; leave out --mpi")
        print_notices(arguments, settings, is_elastic=False)
        _become_mpirun(arguments, command, environment, placement.fixed_hosts(), placement.ssh)
    if settings.preload:
        split_python_command(command)
    make, size = placement.job()
    output = _output_spec(arguments, size, placement.is_elastic, settings.run_id)
    print_notices(arguments, settings, placement.is_elastic)
    watch = watch_flags.watch_spec(arguments, command) if placement.may_coordinate else WatchSpec()
    return functools.partial(
        make, JobSpec(command, environment, settings, output, arguments.run_folder, watch)
    )


def _check_timeline(settings: Settings, origin: str) -> None:
    """Leaves rank 0's file alone, which another node of the job may be writing already."""
    path = Path(settings.timeline_file or f"{settings.timeline}0.json")
    try:
        if path.exists():
            os.close(os.open(path, os.O_RDWR))
        else:
            with contextlib.suppress(FileExistsError):  # The next line has the better reason.
                path.parent.mkdir(parents=True)
            tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"{origin}: cannot write {path}: {error.strerror}") from None


def _output_spec(
    arguments: argparse.Namespace, size: int, may_grow: bool, run_id: str
) -> OutputSpec:
    shown = arguments.show_ranks
    limit = MAX_RANKS if may_grow else size
    if shown and (highest := max(ranks[-1] for ranks in shown)) >= limit:
        raise ValueError(f"--show-ranks names rank {highest}, but the last rank is {limit - 1}")
    folder = Path(arguments.output_filename) if arguments.output_filename else None
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--output-filename: cannot make {folder}: {error.strerror}") from None
    timestamps, logs = arguments.prefix_output_with_timestamp, torchrun.log_spec(arguments, run_id)
    return OutputSpec(shown and frozenset().union(*shown), size, timestamps, folder, logs)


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
    environment |= compat_variables(environment)
    interfaces = read_settings(environment).interfaces
    words = mpirun.command_for(placed, environment, ssh, interfaces, arguments.mpi_args or [])
    words += ["--prefix", arguments.prefix] if arguments.prefix else []
    os.execve(words[0], [*words, *command], environment)


def _split_command(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """Reads leading VARIABLE=value words as a shell does."""
    words = arguments.command
    command = words[1:] if words[:1] == ["--"] else list(words)
    environment = dict(os.environ)
    while command and _ASSIGNMENT.match(command[0]):
        name, _, value = command.pop(0).partition("=")
        environment[name] = value
    if not command:
        raise ValueError("give the command to run, such as: launch -np 4 python train.py")
    return [*torchrun.interpreter_for(command[0], arguments, environment), *command], environment


def _print_engines() -> int:
    found = facts.gather()
    for name, available in found["engines"].items():
        print(f"[{'X' if available else ' '}] {name}")
    print(f"Kernels: {found['kernels']}")
    return 0
