"""A job as the user asked for it."""

from dataclasses import dataclass
from pathlib import Path

from shoal.launcher.starters import Starter
from shoal.runtime.control.ranks import RankTable
from shoal.runtime.control.settings import Settings


@dataclass(frozen=True)
class OutputSpec:
    shown_ranks: frozenset[int]
    timestamps: bool
    folder: Path | None


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    environment: dict[str, str]
    # One for each node of the table.
    starters: list[Starter]
    table: RankTable
    settings: Settings
    output: OutputSpec
    run_folder: Path | None
