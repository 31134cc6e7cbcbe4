"""`shoal bench chaos`, `elastic` and `watching`: what faults, readiness and statistics cost."""

import argparse
import importlib.util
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
_KILL_PERIOD = 15.0
_WARM_UP = 3.0
_LONE = "Two nodes of 1"
_ELASTIC, _RESTARTING = ["chaos.train", "allreduce"], ["digits.train_ddp"]


def chaos(arguments: argparse.Namespace) -> int:
    figures = _train_through_faults(arguments)
    shoal, sizes = [*LAUNCH, "--min-np=1"], [str(arguments.step_seconds), str(arguments.megabytes)]
    systems = {
        "Shoal, one node": ([*shoal, f"-np={_RANKS}"], _ELASTIC + sizes),
        "Shoal, two nodes": ([*shoal, "--hosts=127.0.0.1:2,127.0.0.2:2"], _ELASTIC + sizes),
        "torchrun": (torchrun(_RANKS), _RESTARTING + sizes[:1]),
    }
    if importlib.util.find_spec("torchft"):
        systems["torchft"] = [], ["replicas.supervise", sizes[0], str(_RANKS)]
    if arguments.megabytes:
        lone = "--hosts=127.0.0.1:1,127.0.0.2:1"
        systems = {
            "Two nodes of 2": systems["Shoal, two nodes"],
            _LONE: ([*shoal, lone], _ELASTIC + sizes),
        }
    figures["kills"] = {}
    if arguments.kills:
        with workspace("float32") as folder:
            for name, (launcher, mode) in systems.items():
                print(f"killing workers: {name}", file=sys.stderr)
                size = 2 if name == _LONE else _RANKS
                with Training(folder, launcher, *mode) as job:
                    figures["kills"][name] = _kill_workers(job, size, arguments.kills)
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


def _kill_workers(job: Training, size: int, kills: int) -> dict[str, float]:
    """Goodput is the share of the time that went into steps which were kept."""
    job.wait_for_size(size)
    time.sleep(_WARM_UP)
    first, recoveries = len(job.events("step")) - 1, []
    for number in range(kills):
        victim, began = job.members()[number % size], time.monotonic()
        os.kill(victim["pid"], signal.SIGKILL)
        recoveries.append(job.first_step_after(victim["generation"])["time"] - began)
        job.wait_for_size(size, after=victim["generation"])
        time.sleep(max(0.5, began + _KILL_PERIOD - time.monotonic()))
    steps = job.events("step")[first:]
    pairs = list(itertools.pairwise(steps))
    gaps = [(a, b, b["time"] - a["time"]) for a, b in pairs]
    usual = statistics.median(gap for a, b, gap in gaps if a["generation"] == b["generation"])
    # A step that is done again replaces its earlier try, and one after a pause counts as usual.
    kept = {b["step"]: gap if a["generation"] == b["generation"] else usual for a, b, gap in gaps}
    kept = {step: gap for step, gap in kept.items() if step > steps[0]["step"]}
    joins = [gap - usual for a, b, gap in gaps if b["size"] > a["size"]]
    seconds = steps[-1]["time"] - steps[0]["time"]
    return {
        "median_seconds": statistics.median(recoveries),
        "longest_seconds": max(recoveries),
        "join_seconds": statistics.median(joins or [0]),
        "step_seconds": usual,
        "steps_per_second": (steps[-1]["step"] - steps[0]["step"]) / seconds,
        "steps_redone": len(pairs) - len(kept),
        # What a step takes beyond twice the usual is a commit, or a wait.
        "goodput": sum(min(gap, 2 * usual) for gap in kept.values()) / seconds,
    }


def _chaos_lines(figures: dict[str, Any]) -> list[str]:
    lines = []
    if "faults" in figures:
        growth = ", ".join(f"{count:+} {name}" for name, count in figures["growth"].items())
        lines += [
            "{faults} faults in {steps:,} steps on {ranks} ranks of 3 nodes".format(**figures),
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
        lines += [
            f"SIGKILL of a worker every {_KILL_PERIOD:g} s, at default flags; times in ms",
            f"{'':17}{'step':>6}{'to next step':>14}{'longest':>9}{'at join':>9}"
            f"{'redone':>8}{'goodput':>9}",
        ]
        for name, each in kills.items():
            step, median, longest, join = (
                1000 * each[f"{key}_seconds"] for key in ("step", "median", "longest", "join")
            )
            lines.append(
                f"{name:17}{step:6.0f}{median:14,.0f}{longest:9,.0f}{join:9,.0f}"
                f"{each['steps_redone']:8}{each['goodput']:9.1%}"
            )
    return lines + [f"FAILED: {problem}" for problem in figures["problems"]]


def costs(arguments: argparse.Namespace) -> int:
    ranks, rounds = arguments.num_proc or 16, arguments.rounds
    elastic = [*LAUNCH, "--min-np=1"]
    with workspace("float32") as folder:
        steps = {
            name: _times(folder, [*elastic, "-np=2"], "digits.time_steps", pairs * rounds, seconds)
            for name, pairs, seconds in [("step", 40, 0), ("long_step", 2, arguments.step_seconds)]
        }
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
        print(json.dumps({**steps, "commit": commit, "start": start}, indent=2))
        return 0
    for each in steps.values():
        print(
            f"a step on 2 ranks: {1000 * each['elastic']:.3f} ms elastic, "
            f"{1000 * each['plain']:.3f} ms plain, {each['elastic'] / each['plain'] - 1:+.1%}"
        )
    commit_ms, copy_ms = 1000 * commit["elastic"], 1000 * commit["plain"]
    print(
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


def _times(folder: Path, launcher: list[str], mode: str, *amounts: float) -> dict[str, float]:
    with Training(folder, launcher, mode, *amounts) as job:
        job.finish()
        event = job.events("times")[0]
    return {name: event[name] for name in event.keys() - {"kind", "time", "pid"}}


def _first_step(folder: Path, launcher: list[str], mode: list[str]) -> float:
    with Training(folder, launcher, *mode) as job:
        return float(job.first_step_after(0)["time"] - job.started)
