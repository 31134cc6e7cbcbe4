"""A job as the user asked for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.runtime.control.settings import Settings

if TYPE_CHECKING:
    from shoal.launcher.watch.event_log import EventLog
    from shoal.launcher.watch.metrics import Metrics


@dataclass(frozen=True)
class OutputSpec:
    # None is all.
    shown_ranks: frozenset[int] | None
    # The number of ranks to leave room for in prefixes and file names.
    size: int
    timestamps: bool
    folder: Path | None


@dataclass(frozen=True)
class WatchSpec:
    log: "EventLog | None" = None
    metrics: "Metrics | None" = None


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    environment: dict[str, str]
    settings: Settings
    output: OutputSpec
    run_folder: Path | None
    watch: WatchSpec
