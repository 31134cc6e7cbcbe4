"""A job as the user asked for it."""

from dataclasses import dataclass
from pathlib import Path

from shoal.launcher.output.screen import OutputSpec
from shoal.launcher.watch.observatory import WatchSpec
from shoal.runtime.base.settings import Settings


@dataclass(frozen=True)
class JobSpec:
    command: list[str]
    environment: dict[str, str]
    settings: Settings
    output: OutputSpec
    run_folder: Path | None
    watch: WatchSpec
