"""The flags that are there only for horovodrun's and bfrun's sake, which `--help` leaves out."""

import argparse

from shoal.launcher.cli.options.actions import sets_variable

_NO_CYCLE = "requests run as soon as they match"
_HIERARCHICAL = "collectives between nodes are always hierarchical"
_UNTUNED = "there is nothing to autotune"
_OWN_CHOICE = "Shoal makes that choice itself"

# Each sets a variable to a value.
_SWITCHES = [
    ("--timeline-mark-cycles", "TIMELINE_MARK_CYCLES", 1),
    ("--no-timeline-mark-cycles", "TIMELINE_MARK_CYCLES", 0),
    ("--stall-check", "STALL_CHECK_DISABLE", 0),
]

# Each has its spellings, the number of values, and the notice that says why it does nothing.
_IGNORED: list[tuple[str, int, str]] = [
    ("--cycle-time-ms", 1, _NO_CYCLE),
    ("--cache-capacity", 1, _NO_CYCLE),
    ("--hierarchical-allreduce --no-hierarchical-allreduce", 0, _HIERARCHICAL),
    ("--hierarchical-allgather --no-hierarchical-allgather", 0, _HIERARCHICAL),
    ("--torus-allreduce --no-torus-allreduce", 0, _HIERARCHICAL),
    ("--autotune --no-autotune", 0, _UNTUNED),
    ("--autotune-log-file", 1, _UNTUNED),
    ("--autotune-warmup-samples", 1, _UNTUNED),
    ("--autotune-steps-per-sample", 1, _UNTUNED),
    ("--autotune-bayes-opt-max-samples", 1, _UNTUNED),
    ("--autotune-gaussian-process-noise", 1, _UNTUNED),
    ("--mpi-threads-disable --no-mpi-threads-disable", 0, _OWN_CHOICE),
    ("--num-nccl-streams", 1, _OWN_CHOICE),
    ("--thread-affinity", 1, _OWN_CHOICE),
    ("--use-infiniband", 0, "the engine chooses its transport"),
    ("--gloo-timeout-seconds", 1, "--stall-check-shutdown-time-seconds limits every wait"),
    ("--log-with-timestamp --log-without-timestamp", 0, "see --prefix-output-with-timestamp"),
    ("--log-hide-timestamp --no-log-hide-timestamp", 0, "see --prefix-output-with-timestamp"),
    ("--disable-cache", 0, "no checks are cached"),
    ("--jsrun", 0, "hosts are reached with ssh or srun"),
]


class Ignore(argparse.Action):
    def __call__(
        self, _: object, namespace: argparse.Namespace, __: object, flag: str | None = None
    ) -> None:
        namespace.ignored = namespace.ignored | {flag: self.const}


def add_flags(parser: argparse.ArgumentParser) -> None:
    for flag, variable, value in _SWITCHES:
        action = sets_variable(variable)
        parser.add_argument(flag, action=action, nargs=0, const=value, help=argparse.SUPPRESS)
    parser.set_defaults(ignored={})
    for spellings, count, reason in _IGNORED:
        parser.add_argument(
            *spellings.split(), action=Ignore, nargs=count, const=reason, help=argparse.SUPPRESS
        )
