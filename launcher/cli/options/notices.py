"""Tells the user of flags that have no effect on this kind of job."""

import argparse
import logging
import sys

from shoal.runtime.base.settings import Settings


def print_notices(arguments: argparse.Namespace, settings: Settings, is_elastic: bool) -> None:
    watching = {"--event-log": arguments.event_log, "--metrics-port": arguments.metrics_port}
    watching["--hang-timeout"] = "HANG_TIMEOUT" in arguments.variables
    if settings.engine == "mpi":
        unused = watching | {
            "--show-ranks": arguments.show_ranks,
            "--max-restarts": settings.max_restarts,
        }
        unused["--output-filename"] = arguments.output_filename
        unused["--prefix-output-with-timestamp"] = arguments.prefix_output_with_timestamp
        unused["--preload"] = settings.preload
        unused |= {"--redirects": arguments.redirects, "--tee": arguments.tee}
        unused["--local-ranks-filter"] = arguments.local_ranks_filter
        groups = {"mpirun runs this job; see --mpi-args": unused}
    else:
        groups = {
            "it is for --mpi": {"--mpi-args": arguments.mpi_args, "--prefix": arguments.prefix}
        }
    coordinators = {
        "--reset-limit": arguments.reset_limit is not None,
        "--blacklist-cooldown-range": arguments.blacklist_cooldown_range,
        "--heartbeat-timeout": "HEARTBEAT_TIMEOUT" in arguments.variables,
    }
    if not is_elastic:
        groups["it is for elastic jobs; see --min-np"] = coordinators | {
            "--elastic-timeout": "ELASTIC_TIMEOUT" in arguments.variables,
            "--preemption-notice": settings.preemption_notice,
        }
    if arguments.join:
        sizes = {"--min-np": arguments.min_np, "--max-np": arguments.max_np}
        sizes["--max-restarts"] = "MAX_RESTARTS" in arguments.variables
        groups["the coordinator decides that"] = coordinators | sizes | watching
    for reason, given in groups.items():
        arguments.ignored = arguments.ignored | {flag: reason for flag in given if given[flag]}
    if settings.log_level <= logging.WARNING:
        for flag, reason in arguments.ignored.items():
            say(f"{flag} has no effect: {reason}")


def say(text: str) -> None:
    print("shoal:", text, file=sys.stderr, flush=True)
