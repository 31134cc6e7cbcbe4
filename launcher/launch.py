"""Run a command as a distributed job, one copy for each rank."""

import argparse
import os
import re
import shutil
import sys

from shoal.launcher import values
from shoal.launcher.job import JobSpec, run_job
from shoal.runtime import _core
from shoal.runtime.control.messages import Settings
from shoal.runtime.control.ranks import RankTable

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = Settings()
    parser.add_argument(
        "-np",
        "--num-proc",
        type=values.process_count,
        required=True,
        metavar="N",
        help="the number of ranks, or 'gpu' or 'cpu' for one on each",
    )
    parser.add_argument(
        "--show-ranks",
        type=values.rank_ranges,
        metavar="RANKS",
        help="show only these ranks' output, such as 0,4-7; a failure is shown from any rank",
    )
    parser.add_argument(
        "--grace-period",
        type=values.non_negative,
        default=defaults.grace_period,
        metavar="SECONDS",
        help="the time between telling a worker to stop and killing it (default: %(default)g)",
    )
    parser.add_argument(
        "--stall-check-warning-time-seconds",
        type=values.non_negative,
        default=defaults.stall_warning,
        metavar="SECONDS",
        help="name the missing ranks once a collective has waited this long; 0 is never "
        "(default: %(default)g)",
    )
    parser.add_argument(
        "--stall-check-shutdown-time-seconds",
        type=values.non_negative,
        default=defaults.stall_limit,
        metavar="SECONDS",
        help="end the job once a collective has waited this long (default: never)",
    )
    parser.add_argument(
        "--fusion-threshold-mb",
        type=values.non_negative,
        metavar="MIB",
        help="fuse waiting tensors up to this size (default: 64)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        spec = _job_spec(arguments)
    except ValueError as error:
        parser.error(str(error))
    return run_job(spec)


def _job_spec(arguments: argparse.Namespace) -> JobSpec:
    size = arguments.num_proc
    if size > _core.MAX_LOCAL_RANKS:
        raise ValueError(
            f"-np is {size}, but a machine holds at most {_core.MAX_LOCAL_RANKS} ranks"
        )
    shown = arguments.show_ranks or [range(size)]
    if (highest := max(ranks[-1] for ranks in shown)) >= size:
        raise ValueError(f"--show-ranks names rank {highest}, but the last rank is {size - 1}")
    threshold = arguments.fusion_threshold_mb
    command, environment = _split_command(arguments.command)
    return JobSpec(
        command=command,
        environment=environment,
        table=RankTable.filling([size]),
        shown_ranks=frozenset().union(*shown),
        settings=Settings(
            grace_period=arguments.grace_period,
            stall_warning=arguments.stall_check_warning_time_seconds,
            stall_limit=arguments.stall_check_shutdown_time_seconds,
            fusion_bytes=None if threshold is None else int(threshold * 2**20),
        ),
    )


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
