"""A job as the user asked for it."""

from dataclasses import dataclass
from pathlib import Path

from shoal.runtime.control.settings import Settings


@dataclass(frozen=True)
class OutputSpec:
    # None is all.
    shown_ranks: frozenset[int] | None
    # The number of ranks to leave room for in prefixes and file names.
    size: int
    timestamps: bool
    folder: Path | None


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    environment: dict[str, str]
    settings: Settings
    output: OutputSpec
    run_folder: Path | None
