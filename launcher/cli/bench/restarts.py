"""`shoal bench restarts`: how long a kill stops a script that knows nothing of Shoal."""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from shoal.launcher.cli.bench.training import LAUNCH, Training, torchrun

_TRAINING_SECONDS = 3.0


def main(arguments: argparse.Namespace) -> int:
    ranks = arguments.num_proc or 2
    shoal = [*LAUNCH, f"-np={ranks}", "--max-restarts=1"]
    launchers = {
        "Shoal": shoal,
        "Shoal, cold": [*shoal, "--no-warm-restarts"],
        "torchrun": torchrun(ranks, restarts=1),
    }
    times = {name: {"start": list[float](), "restart": list[float]()} for name in launchers}
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        for number in range(arguments.rounds):
            for name, launcher in launchers.items():
                print(f"round {number + 1} of {arguments.rounds}: {name}", file=sys.stderr)
                with Training(Path(folder), launcher, "plain_ddp.train") as job:
                    times[name]["start"].append(job.first_step_after(0)["time"] - job.started)
                    times[name]["restart"].append(_time_a_kill(job, victim=number % ranks))
    if arguments.json:
        print(json.dumps(times, indent=2))
        return 0
    print(f"Plain DDP on Gloo, {ranks} ranks, --max-restarts 1; seconds")
    print(f"{'':12}{'to first step':>15}{'kill to next step':>19}{'longest':>9}")
    for name, each in times.items():
        start, restart = map(statistics.median, each.values())
        print(f"{name:12}{start:15.2f}{restart:19.2f}{max(each['restart']):9.2f}")
    return 0


def _time_a_kill(job: Training, victim: int) -> float:
    time.sleep(_TRAINING_SECONDS)
    pid, began = job.members()[victim]["pid"], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    return float(job.first_step_after(1)["time"] - began)
