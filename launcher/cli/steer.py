"""`shoal drain` and `shoal resize`."""

import argparse
import sys

from shoal.launcher.base import values
from shoal.launcher.watch.remote import Drain, Resize, add_job_argument, ask, find_job
from shoal.runtime.protocol.control import JobResult


def add_drain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", help="as it was listed, or the hostname of a node that joined")
    add_job_argument(parser)


def add_resize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", type=values.positive_integer, help="the number of ranks")
    add_job_argument(parser)


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = Drain(arguments.host) if "host" in arguments else Resize(arguments.size)
    outcome = ask(find_job(parser, arguments.job, only_elastic=True), command)
    assert isinstance(outcome, JobResult)
    print(f"shoal: {outcome.reason}", file=sys.stderr if outcome.status else sys.stdout)
    return outcome.status
