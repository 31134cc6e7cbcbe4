"""`shoal bench chaos`, `elastic` and `watching`: what faults, readiness and statistics cost."""

import argparse
import itertools
import json
import math
import os
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from shoal.launcher.cli.bench import outages
from shoal.launcher.cli.bench.runner import BenchmarkError
from shoal.launcher.cli.bench.soak import FAULTS, RESET, Soak
from shoal.launcher.cli.bench.training import LAUNCH, Training, torchrun, workspace

_RANKS = 4
# Long enough for torchrun to train between its restarts.
_KILL_PERIOD = 30.0
_WARM_UP = 3.0
_ELASTIC, _RESTARTING = ["chaos.train", "allreduce"], ["digits.train_ddp"]


def chaos(arguments: argparse.Namespace) -> int:
    figures = _train_through_faults(arguments)
    shoal = [*LAUNCH, "--min-np=1", "--commit-interval=1"]
    systems = {
        "Shoal, one node": ([*shoal, f"-np={_RANKS}"], _ELASTIC),
        "Shoal, two nodes": ([*shoal, "--hosts=127.0.0.1:2,127.0.0.2:2"], _ELASTIC),
        "torchrun": (torchrun(_RANKS), _RESTARTING),
    }
    figures["kills"] = {}
    if arguments.kills:
        with workspace("float32") as folder:
            for name, (launcher, mode) in systems.items():
                print(f"killing workers under {name}", file=sys.stderr)
                with Training(folder, launcher, *mode) as job:
                    figures["kills"][name] = _kill_workers(job, arguments.kills)
    print(json.dumps(figures, indent=2) if arguments.json else "\n".join(_chaos_lines(figures)))
    return 1 if figures["problems"] else 0


def _train_through_faults(arguments: argparse.Namespace) -> dict[str, Any]:
    chosen = [RESET] * arguments.resets + arguments.blackouts
    menu, count = chosen or FAULTS, len(chosen) or arguments.faults
    if not (count or arguments.minutes):
        return {"problems": []}
    if reason := outages.isolate():
        if chosen:
            raise BenchmarkError(f"cannot make resets or blackouts: {reason}")
        print(f"leaving out resets and blackouts: {reason}", file=sys.stderr)
        menu = [kind for kind in menu if isinstance(kind, str) and kind != RESET]
    with workspace("float64") as folder:
        soak = Soak(folder, arguments.training, arguments.seed, menu)
        figures = soak.run(count, 60 * arguments.minutes)
        if arguments.resets:
            # Each time that it ends, it takes seconds to start again.
            resets = math.ceil(arguments.resets / 10)
            figures["fixed_size"] = outages.reset_a_fixed_job(folder, resets, arguments.seed)
            figures["problems"] += figures["fixed_size"].pop("problems")
    return figures


def _kill_workers(job: Training, kills: int) -> dict[str, float]:
    """Goodput is the share of the time that went into steps which were kept."""
    job.wait_for_size(_RANKS)
    time.sleep(_WARM_UP)
    first, recoveries = len(job.events("step")) - 1, []
    for number in range(kills):
        victim, began = job.members()[number % _RANKS], time.monotonic()
        os.kill(victim["pid"], signal.SIGKILL)
        recoveries.append(job.first_step_after(victim["generation"])["time"] - began)
        job.wait_for_size(_RANKS, after=victim["generation"])
        time.sleep(max(0.5, began + _KILL_PERIOD - time.monotonic()))
    steps = job.events("step")[first:]
    # A step that is done again replaces its earlier try.
    kept = {
        later["step"]: later["time"] - earlier["time"]
        for earlier, later in itertools.pairwise(steps)
        if earlier["generation"] == later["generation"]
    }
    seconds = steps[-1]["time"] - steps[0]["time"]
    return {
        "median_seconds": statistics.median(recoveries),
        "longest_seconds": max(recoveries),
        "steps_per_second": (steps[-1]["step"] - steps[0]["step"]) / seconds,
        "goodput": sum(kept.values()) / seconds,
    }


def _chaos_lines(figures: dict[str, Any]) -> list[str]:
    lines = []
    if "faults" in figures:
        growth = ", ".join(f"{count:+} {name}" for name, count in figures["growth"].items())
        lines += [
            "{faults} faults in {steps:,} steps on 3 nodes of 2 ranks".format(**figures),
            "  weights differ from one process's by {weight_difference:.1e}".format(**figures)
            if "weight_difference" in figures
            else "  accuracy is {accuracy_shortfall:.2%} below one process's".format(**figures),
            "  {misused_samples} samples skipped or repeated in {epochs} epochs".format(**figures),
            "  {steps_repeated_by_drains_and_joins} steps repeated by drains and joins".format(
                **figures
            ),
            "  {steps_repeated_by_outages} by resets and blackouts".format(**figures),
            f"  growth over the second half: {growth}",
            f"{'pause after':20}{'count':>7}{'median ms':>11}{'longest ms':>12}",
        ]
        for kind, times in sorted(figures["pauses"].items()):
            median, longest = 1000 * statistics.median(times), 1000 * max(times)
            lines.append(f"{kind:20}{len(times):7}{median:11,.0f}{longest:12,.0f}")
    if "fixed_size" in figures:
        lines.append(outages.describe_fixed(figures["fixed_size"]))
    if kills := figures["kills"]:
        lines.append(
            f"SIGKILL of one of {_RANKS} workers every {_KILL_PERIOD:g} s, to the next step"
        )
        for name, each in kills.items():
            speedup = kills["torchrun"]["median_seconds"] / each["median_seconds"]
            lines.append(
                f"  {name:17} median {1000 * each['median_seconds']:6,.0f} ms, longest "
                f"{1000 * each['longest_seconds']:6,.0f} ms, {speedup:5.1f}x torchrun; "
                f"{each['steps_per_second']:.0f} steps/s, goodput {each['goodput']:.0%}"
            )
    return lines + [f"FAILED: {problem}" for problem in figures["problems"]]


def costs(arguments: argparse.Namespace) -> int:
    ranks, rounds = arguments.num_proc or 16, arguments.rounds
    elastic = [*LAUNCH, "--min-np=1"]
    with workspace("float32") as folder:
        step = _times(folder, [*elastic, "-np=2"], "digits.time_steps", 40 * rounds)
        commit = _times(
            folder, [*elastic, "-np=1", f"--state-dir={folder}/state"], "digits.time_commits", 400
        )
        launchers = {
            "shoal": ([*LAUNCH, f"-np={ranks}", "--preload=torch"], _ELASTIC),
            "torchrun": (torchrun(ranks), _RESTARTING),
        }
        samples = [[_first_step(folder, *how) for how in launchers.values()] for _ in range(rounds)]
    start = dict(zip(launchers, map(statistics.median, zip(*samples, strict=True)), strict=True))
    if arguments.json:
        print(json.dumps({"step": step, "commit": commit, "start": start}, indent=2))
        return 0
    step_ms, plain_step_ms, commit_ms, copy_ms = (
        1000 * each[name] for each in (step, commit) for name in ("elastic", "plain")
    )
    print(
        f"a step on 2 ranks: {step_ms:.3f} ms elastic, {plain_step_ms:.3f} ms plain, "
        f"{step_ms / plain_step_ms - 1:+.1%}\n"
        f"a commit of 400 MB on 1 rank: {commit_ms:.0f} ms, a copy {copy_ms:.0f} ms, "
        f"{commit_ms / copy_ms:.2f}x; {commit['copies']} copies held\n"
        f"to the first step on {ranks} ranks: {start['shoal']:.1f} s with --preload torch, "
        f"torchrun {start['torchrun']:.1f} s, {start['torchrun'] / start['shoal']:.1f}x"
    )
    return 0


def watching(arguments: argparse.Namespace) -> int:
    launcher = [*LAUNCH, f"-np={arguments.num_proc or 2}"]
    with workspace("float32") as folder:
        times = _times(folder, launcher, "digits.time_watching", 30 * arguments.rounds)
    summary = (
        f"a step takes {1000 * times['plain']:.2f} ms; "
        f"statistics add {times['statistics'] - 1:+.1%}, "
        f"and with the timeline {times['timeline'] - 1:+.1%}"
    )
    print(json.dumps(times, indent=2) if arguments.json else summary)
    return 0


def _times(folder: Path, launcher: list[str], mode: str, amount: int) -> dict[str, float]:
    with Training(folder, launcher, mode, amount) as job:
        job.finish()
        event = job.events("times")[0]
    return {name: event[name] for name in event.keys() - {"kind", "time", "pid"}}


def _first_step(folder: Path, launcher: list[str], mode: list[str]) -> float:
    with Training(folder, launcher, *mode) as job:
        return float(job.first_step_after(0)["time"] - job.started)
