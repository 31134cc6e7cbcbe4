"""The flags of `launch`."""

import argparse

from shoal.launcher.base import values
from shoal.launcher.cli.options import compatibility, elastic_flags, torchrun_flags, watch_flags
from shoal.launcher.cli.options.actions import sets_variable
from shoal.launcher.jobs.run_folder import AdoptFolder
from shoal.runtime.base.settings import Settings

# These and torchrun's flags must make no abbreviation of an older flag ambiguous.
_ADDED_LATER = {"--keep-snapshots", "--no-attach"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-np N] [-H HOSTS] [flags] COMMAND ..."
    parser.epilog = "The other flags of horovodrun, bfrun and torchrun are accepted too."
    parser.set_defaults(variables={})
    _add_placement(parser.add_argument_group("where to run"))
    elastic_flags.add_flags(parser.add_argument_group("elastic training"))
    _add_output(parser.add_argument_group("output"))
    _add_limits(parser.add_argument_group("limits"))
    _add_engines(parser.add_argument_group("moving tensors"))
    torchrun_flags.add_flags(
        parser.add_argument_group("as torchrun, with one command on each node")
    )
    compatibility.add_flags(parser)
    parser.add_argument(
        "--config-file",
        type=values.non_empty,
        metavar="FILE",
        help="horovodrun's YAML; flags override it",
    )
    parser.add_argument("-cb", "--check-build", action="store_true", help="list the engines")
    parser.add_argument("--run-folder", action=AdoptFolder, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")


def with_command_marked(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """Puts "--" before the command, or argparse would take its flags for abbreviations of ours.

    It also spells out those that are.
    """
    known, words, index = parser._option_string_actions, list(words), 0
    later = torchrun_flags.spellings() | _ADDED_LATER
    while index < len(words) and (word := words[index]).startswith("-"):
        if word == "--":
            return words
        # One that holds its value as -p22 does matches nothing here.
        start, equals, value = word.partition("=")
        meant = [start] if start in known else [flag for flag in known if flag.startswith(start)]
        meant = [flag for flag in meant if flag not in later] or meant
        if len({known[flag] for flag in meant}) == 1:
            words[index] = meant[0] + equals + value
        count = known[meant[0]].nargs if meant and not equals else 0
        index += 1 + (count if isinstance(count, int) else 1)
    return [*words[:index], "--", *words[index:]] if index < len(words) else words


def variables_of(arguments: argparse.Namespace) -> dict[str, str]:
    return {f"SHOAL_{name}": value for name, value in arguments.variables.items()}


def _add_placement(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "-np",
        "--num-proc",
        type=values.process_count,
        metavar="N",
        help="the number of ranks, or 'gpu' or 'cpu' for one on each (default: every listed slot)",
    )
    hosts = group.add_mutually_exclusive_group()
    hosts.add_argument("-H", "--hosts", help="such as a:8,b:8 (default: this machine)")
    hosts.add_argument(
        "-hostfile",
        "--hostfile",
        type=values.non_empty,
        metavar="FILE",
        help="lines like 'a slots=8'",
    )
    hosts.add_argument(
        "--host-discovery-script",
        type=values.non_empty,
        metavar="SCRIPT",
        help="prints the hosts, again and again",
    )
    hosts.add_argument(
        "--join",
        type=values.non_empty,
        metavar="HOST[:PORT]",
        help="add -np ranks here to a 'shoal coordinator'",
    )
    group.add_argument(
        "--preload",
        type=values.comma_list,
        action=sets_variable("PRELOAD", ",".join),
        metavar="MODULES",
        help="import these once on each node, and fork the workers from there; such as: torch",
    )
    group.add_argument(
        "--compat",
        action=sets_variable("COMPAT"),
        nargs=0,
        const=1,
        help="make 'import horovod.torch' and 'import bluefog.torch' give Shoal",
    )
    group.add_argument(
        "--no-attach",
        action=sets_variable("ATTACH"),
        nargs=0,
        const=0,
        help="leave Hugging Face's Trainer, Lightning and Accelerate as they are",
    )
    group.add_argument(
        "--slots-per-host",
        type=values.positive_integer,
        metavar="N",
        help="for hosts that are listed without slots (default: an even share)",
    )
    group.add_argument("-p", "--ssh-port", type=values.port, metavar="PORT", help="as ssh's -p")
    group.add_argument("-i", "--ssh-identity-file", metavar="FILE", help="as ssh's -i")
    group.add_argument(
        "--network-interface",
        "--network-interfaces",
        type=values.comma_list,
        action="extend",
        metavar="NAMES",
        help="interfaces or subnets by which nodes reach each other (default: any that works)",
    )


def _add_output(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--show-ranks",
        type=values.rank_ranges,
        metavar="RANKS",
        help="show only these ranks' output, such as 0,4-7; a failure is shown from any rank",
    )
    group.add_argument(
        "--output-filename",
        type=values.non_empty,
        metavar="DIR",
        help="also write DIR/rank.N/stdout and stderr",
    )
    group.add_argument(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="put the time before each line",
    )
    group.add_argument(
        "--timeline-filename",
        action=sets_variable("TIMELINE"),
        metavar="PREFIX",
        help="each rank writes a Chrome trace to PREFIX<rank>.json, or rank 0 to a .json file",
    )
    watch_flags.add_flags(group)
    group.add_argument(
        "--log-level",
        action=sets_variable("LOG_LEVEL"),
        metavar="LEVEL",
        help="for Shoal's own notices: debug, info, warning (default) or error",
    )
    group.add_argument(
        "--verbose",
        action=sets_variable("LOG_LEVEL"),
        nargs=0,
        const="debug",
        help="--log-level debug",
    )


def _add_limits(group: argparse._ArgumentGroup) -> None:
    defaults = Settings()
    for flag, variable, meaning in [
        (
            "--start-timeout",
            "START_TIMEOUT",
            f"for every host's daemon to start (default: {defaults.start_timeout:g})",
        ),
        (
            "--grace-period",
            "GRACE_PERIOD",
            f"between telling a worker to stop and killing it (default: {defaults.grace_period:g})",
        ),
        (
            "--stall-check-warning-time-seconds",
            "STALL_CHECK_TIME_SECONDS",
            f"until a collective names the missing ranks (default: {defaults.stall_warning:g})",
        ),
        (
            "--stall-check-shutdown-time-seconds",
            "STALL_SHUTDOWN_TIME_SECONDS",
            "until such a wait ends the job (default: never)",
        ),
    ]:
        action = sets_variable(variable)
        group.add_argument(
            flag, type=values.non_negative, action=action, metavar="SECONDS", help=meaning
        )
    switch = sets_variable("STALL_CHECK_DISABLE")
    group.add_argument("--no-stall-check", action=switch, nargs=0, const=1, help="turn both off")
    elastic_flags.add_max_restarts(group)
    group.add_argument(
        "--no-warm-restarts",
        action=sets_variable("WARM_RESTARTS"),
        nargs=0,
        const=0,
        help="start each worker anew, and fork none from a process that has its libraries",
    )


def _add_engines(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--fusion-threshold-mb",
        type=values.non_negative,
        action=sets_variable("FUSION_THRESHOLD", lambda mebibytes: int(mebibytes * 2**20)),
        metavar="MIB",
        help=f"fuse waiting tensors up to this size (default: {Settings().fusion_bytes >> 20})",
    )
    engine, choice = sets_variable("ENGINE"), group.add_mutually_exclusive_group()
    choice.add_argument("--gloo", action=engine, nargs=0, const="gloo", help="use Gloo (default)")
    choice.add_argument("--mpi", action=engine, nargs=0, const="mpi", help="use mpirun and MPI")
    group.add_argument(
        "--mpi-args",
        "--extra-mpi-flags",
        "--binding-args",
        type=values.shell_words,
        action="extend",
        metavar="ARGS",
        help="more arguments for mpirun",
    )
    group.add_argument("--prefix", metavar="DIR", help="where Open MPI is, for mpirun")
    group.add_argument("--tcp", action="store_true", help="keep NCCL off InfiniBand")
