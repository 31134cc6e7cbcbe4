"""`shoal bench frameworks`: unchanged Trainer and Lightning scripts, beside torchrun on Gloo."""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.launcher.cli.bench.runner import BenchmarkError
from shoal.launcher.cli.bench.training import torchrun
from shoal.runtime.base.programs import LAUNCH, module_command

# Each job's name, its module, and the packages that it needs.
_JOBS = [
    ("Trainer", "trainer_job", ("transformers", "accelerate")),
    ("Lightning", "lightning_job", ("lightning",)),
]
_STEPS, _WARM_UP = 300, 10
_KILLS = "40:0,260:1"


def main(arguments: argparse.Namespace) -> int:
    results = {}
    for name, module, packages in _JOBS:
        if missing := [each for each in packages if not importlib.util.find_spec(each)]:
            print(f"shoal: leaving out {name}: pip install {' '.join(missing)}", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
            each = _compare(Path(folder), module, arguments.num_proc or 2, arguments.rounds)
        results[name] = each
        if not arguments.json:
            print(
                f"{name}: a step takes {1000 * each['step']:.1f} ms, and "
                f"{1000 * each['torchrun_step']:.1f} ms under torchrun; "
                f"the longest between two steps with {each['kills']} kills is "
                f"{1000 * each['longest']:.0f} ms; the weights then differ from torchrun's by "
                f"{each['difference']:.1e} of the distance that they moved"
            )
    if arguments.json:
        print(json.dumps(results, indent=2))
    return 0 if results else 1


def _compare(folder: Path, module: str, ranks: int, rounds: int) -> dict[str, float]:
    def shoal(size: int) -> list[str]:
        return [*LAUNCH, f"-np={size}", "--min-np=1"]

    steps: dict[str, list[float]] = {"step": [], "torchrun_step": []}
    for number in range(rounds):
        steps["step"] += _train(shoal(ranks), module, folder / f"shoal-{number}")
        steps["torchrun_step"] += _train(torchrun(ranks, 0), module, folder / f"torchrun-{number}")
    # With one more, the second victim is there even if the first has not been replaced yet.
    reference, disturbed = folder / "reference", folder / "disturbed"
    _train(torchrun(ranks + 1, 0), module, reference)
    longest = max(_train(shoal(ranks + 1), module, disturbed, f"--kill-at={_KILLS}"))
    output = _output(module_command("shoal._bench.distance", str(reference), str(disturbed)))
    return {name: statistics.median(each) for name, each in steps.items()} | {
        "longest": longest,
        "kills": len(_KILLS.split(",")),
        "difference": float(output),
    }


def _train(launcher: list[str], module: str, folder: Path, *flags: str) -> list[float]:
    """The seconds from each step to the next, as the first rank to finish them saw it."""
    print(f"{module}: {folder.name}", file=sys.stderr)
    folder.mkdir()
    words = (f"--folder={folder}", f"--steps={_STEPS}", *flags)
    _output([*launcher, *module_command(f"shoal._bench.{module}", *words)])
    lines = [line.split() for each in folder.glob("steps-*") for line in each.open()]
    ends = dict(sorted(((int(step), float(end)) for step, end, _ in lines), reverse=True))
    in_order = [ends[step] for step in sorted(ends)][_WARM_UP:]
    return [later - earlier for earlier, later in itertools.pairwise(in_order)]


def _output(command: list[str]) -> str:
    environment = dict(os.environ) | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if job.returncode:
        raise BenchmarkError(f"a job's status is {job.returncode}:\n{job.stderr[-4000:]}")
    return job.stdout
