"""The flags by which a job's coordinator shows what happens."""

import argparse
from pathlib import Path

from shoal.launcher.base import values
from shoal.launcher.watch.observatory import WatchSpec
from shoal.runtime.transport.beacon import LOOPBACK


def add_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--event-log",
        type=Path,
        metavar="FILE",
        help="add the job's events to it, for 'shoal report'",
    )
    group.add_argument(
        "--metrics-port",
        type=_endpoint,
        metavar="[ADDRESS:]PORT",
        help="serve Prometheus metrics, on loopback unless an address is given",
    )


def watch_spec(arguments: argparse.Namespace, command: list[str]) -> WatchSpec:
    """Raises ValueError if the file or the port cannot be had."""
    from shoal.launcher.watch.event_log import EventLog

    log = EventLog(arguments.event_log, command) if arguments.event_log else None
    if not arguments.metrics_port:
        return WatchSpec(log)
    from shoal.launcher.watch.metrics import Metrics

    return WatchSpec(log, Metrics(*arguments.metrics_port))


def _endpoint(text: str) -> tuple[str, int]:
    address, _, port = text.strip().rpartition(":")
    return address.strip("[]") or LOOPBACK, values.port(port)
