"""The flags of horovodrun and bfrun that Shoal has no use for. They are accepted with a notice."""

import argparse
from collections.abc import Iterator

_NO_CYCLE = "requests run as soon as they match"
_HIERARCHICAL = "collectives between nodes are always hierarchical"
_UNTUNED = "there is nothing to autotune"
_OWN_CHOICE = "Shoal makes that choice itself"

# Each entry has the spellings, the number of values, and why the flag does nothing.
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


class _Ignore(argparse.Action):
    def __call__(
        self, _: object, namespace: argparse.Namespace, __: object, flag: str | None = None
    ) -> None:
        namespace.ignored = namespace.ignored | {flag: self.const}


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(ignored={})
    for spellings, count, reason in _IGNORED:
        parser.add_argument(
            *spellings.split(), action=_Ignore, nargs=count, const=reason, help=argparse.SUPPRESS
        )


def notices(arguments: argparse.Namespace) -> Iterator[str]:
    for flag, reason in arguments.ignored.items():
        yield f"{flag} has no effect: {reason}"
