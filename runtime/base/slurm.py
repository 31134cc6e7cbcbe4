"""Reads Slurm's variables and compressed lists."""

import itertools
import re
from collections.abc import Mapping

import psutil


def is_task_of_srun(environment: Mapping[str, str]) -> bool:
    """A batch script and the shell of salloc may have a step's variables too."""
    # The id of that shell's step is a constant just below 2**32.
    is_numbered = re.fullmatch(r"\d{1,9}", environment.get("SLURM_STEP_ID", ""))
    if not (is_numbered and environment.get("SLURM_STEP_NUM_TASKS")):
        return False
    # A batch job inherits those of the step that submitted it. Its slurmstepd's title tells.
    try:
        parent = psutil.Process(psutil.Process(int(environment["SLURM_TASK_PID"])).ppid())
        return ".batch" not in " ".join(parent.cmdline())
    except (KeyError, psutil.Error):
        return True


def expand_hosts(text: str) -> list[str]:
    """Such as "gpu[01-03,7],login"."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += ["".join(pieces) for pieces in itertools.product(*choices)]
    return hosts


def expand_counts(text: str) -> list[int]:
    """Such as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers
