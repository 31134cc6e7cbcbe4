"""The flags of elastic jobs."""

import argparse

from shoal.launcher.base import values
from shoal.launcher.cli.options.actions import sets_variable
from shoal.launcher.jobs import key_file
from shoal.runtime.base.location import checked_location
from shoal.runtime.base.settings import Settings
from shoal.runtime.transport.sockets import Keys

DEFAULT_PORT = 29400
DEFAULT_COOLDOWN = (5.0, 300.0)


def add_limits(group: argparse._ActionsContainer) -> None:
    """Those that the coordinator applies."""
    count, defaults = values.positive_integer, Settings()
    group.add_argument(
        "--min-np",
        "--min-num-proc",
        type=count,
        metavar="N",
        help="go on through faults, with at least this many ranks (default: -np)",
    )
    group.add_argument(
        "--max-np",
        "--max-num-proc",
        type=count,
        metavar="N",
        help="grow to at most this many ranks (default: every slot)",
    )
    group.add_argument(
        "--reset-limit",
        type=values.whole_number,
        metavar="N",
        help="fail after this many recoveries and resizes (default: no limit)",
    )
    for flag, meaning, default in [
        ("elastic-timeout", "to wait for enough ranks", defaults.elastic_timeout),
        ("heartbeat-timeout", "until a silent node is evicted", defaults.heartbeat_timeout),
        (
            "hang-timeout",
            "until a rank that the others wait for is replaced, or ends a job of fixed size; "
            "0 is never",
            defaults.hang_timeout,
        ),
    ]:
        group.add_argument(
            f"--{flag}",
            type=values.non_negative,
            action=sets_variable(flag.upper().replace("-", "_")),
            metavar="SECONDS",
            help=f"{meaning} (default: {default:g})",
        )


def add_max_restarts(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--max-restarts",
        "--max_restarts",
        type=values.whole_number,
        action=sets_variable("MAX_RESTARTS"),
        metavar="N",
        help="after a failure outside elastic.run, start all workers again up to N times, as "
        "torchrun does (default: 0, and in an elastic job until the failures repeat)",
    )


def add_state_dir(group: argparse._ActionsContainer, purpose: str) -> None:
    group.add_argument(
        "--state-dir",
        type=location,
        action=sets_variable("STATE_DIR"),
        metavar="PATH",
        help=f"a folder or fsspec URL {purpose}",
    )


def location(text: str) -> str:
    try:
        return checked_location(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_flags(group: argparse._ArgumentGroup) -> None:
    add_limits(group)
    group.add_argument(
        "--blacklist-cooldown-range",
        type=values.non_negative,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="seconds before a lost host is tried again, doubling (default: {:g} {:g})".format(
            *DEFAULT_COOLDOWN
        ),
    )
    add_state_dir(group, "to save commits to, and to resume from")
    group.add_argument(
        "--keep-snapshots",
        type=values.positive_integer,
        action=sets_variable("KEEP_SNAPSHOTS"),
        metavar="N",
        help=f"how many of the newest snapshots to keep (default: {Settings().keep_snapshots})",
    )
    group.add_argument(
        "--commit-interval",
        type=values.non_negative,
        action=sets_variable("COMMIT_INTERVAL"),
        metavar="SECONDS",
        help=f"how often step_done() commits (default: {Settings().commit_interval:g})",
    )
    group.add_argument(
        "--preemption-notice",
        choices=["aws", "gcp", "azure"],
        action=sets_variable("PREEMPTION_NOTICE"),
        help="drain a node when this cloud says that it will be preempted",
    )
    group.add_argument(
        "--key-file",
        type=values.non_empty,
        metavar="FILE",
        help="the secret that the nodes share, for --join or --nnodes",
    )


def shared_keys(arguments: argparse.Namespace) -> tuple[Keys, Keys] | None:
    """Those of a job whose nodes start themselves."""
    if arguments.meeting:
        return key_file.keys_for_meeting(arguments.meeting.name, arguments.key_file)
    if arguments.join and not arguments.key_file:
        raise ValueError("--join needs the coordinator's --key-file")
    return key_file.read_keys(arguments.key_file) if arguments.join else None


def sizes(start: int | None, arguments: argparse.Namespace) -> tuple[int, int]:
    """The ranks needed to start, and to go on."""
    start = start or arguments.min_np
    if not start:
        raise ValueError("give the number of ranks with -np or --min-np")
    minimum = arguments.min_np or start
    if minimum > start:
        raise ValueError(f"--min-np is {minimum}, which is above the {start} ranks to start with")
    if arguments.max_np and arguments.max_np < start:
        raise ValueError(f"--max-np is {arguments.max_np}, below the {start} ranks to start with")
    return start, minimum


def cooldown(arguments: argparse.Namespace) -> tuple[float, float]:
    low, high = arguments.blacklist_cooldown_range or DEFAULT_COOLDOWN
    if not 0 < low <= high <= 3600:
        raise ValueError("--blacklist-cooldown-range needs 0 < LOW <= HIGH <= 3600")
    return low, high
