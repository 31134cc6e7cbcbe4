"""Checks Shoal on this machine's GPUs, and times it beside plain NCCL. See docs/gpus.md."""

import argparse
import importlib.util
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from devices.runs import Run, launch
from shoal.runtime.base.machine import visible_gpus
from shoal.runtime.base.settings import Settings

# Functions in cases.py.
CASES = {
    "collectives": "Every collective and dtype",
    "streams": "Late inputs, on the script's own streams",
    "optimizers": "Distributed, sharded and decentralized optimizers",
    "diloco": "DiLoCo",
    "mixed_precision": "Mixed precision, with an overflow on one rank",
    "batch_norm": "SyncBatchNorm",
    "windows": "Neighbour averaging and windows",
    "split_model": "A model split between a CPU rank and a GPU rank",
    "ddp": "DDP on the shoal backend",
    "fsdp2": "FSDP2 on the shoal backend",
    "own_gpu_only": "No memory on other ranks' GPUs",
    "early_exit": "A rank exits before the others have its data",
}
LIVE, COMMITTED = "from the survivors' step", "from the (last )?commit"


class Faults(NamedTuple):
    """A run of trainer.py. Each event has its function, its rank and what the launcher must say."""

    title: str
    events: list[tuple[str, int | None, str]]
    flags: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    apart: bool = False


FAULTS = {
    "kills": Faults(
        "Kills and joins, and a rollback to a commit made behind a step",
        [("timed_kill", 2, LIVE), ("kill_in_reduction", 0, LIVE), ("roll_back", None, COMMITTED)],
        flags=("--commit-interval=0",),
    ),
    "nodes": Faults(
        "DDP on three nodes, with a kill inside NCCL",
        [("kill_in_reduction", 1, LIVE)],
        options=("ddp",),
        apart=True,
    ),
    "commits": Faults(
        "commit() after every step, with a kill inside NCCL",
        [("kill_in_reduction", 1, COMMITTED)],
        options=("commits",),
        apart=True,
    ),
    "sharded": Faults(
        "ShardedOptimizer, with a kill inside NCCL",
        [("kill_in_reduction", 1, COMMITTED)],
        flags=("--commit-interval=0",),
        options=("sharded",),
    ),
    "resharding": Faults(
        "FSDP2, with a kill inside NCCL",
        [("kill_in_reduction", 1, "training on 3 ranks")],
        flags=("--commit-interval=0",),
        options=("fsdp2",),
    ),
    "gossip": Faults(
        "Decentralized training, with a kill and a join",
        [("kill", 1, "training on 3 ranks")],
        options=("gossip",),
    ),
    "hang": Faults(
        "A GPU hangs, and its rank is replaced",
        [("hang", 1, f"rank 1 on localhost hung.*?{LIVE}")],
        flags=("--hang-timeout=8",),
    ),
}
# Each has its title, and the module that it needs.
FRAMEWORKS = {
    "trainer": ("Hugging Face's Trainer, with a kill and a join", "transformers.trainer"),
    "lightning": ("Lightning, with a kill and a join", "lightning.pytorch"),
}
NAMES = [*CASES, *FAULTS, *FRAMEWORKS, "timing"]
# Seconds on real GPUs, for one job and for all. A simulation may be on a crowded machine.
_JOB_LIMIT, _LIMIT, _SIMULATED_JOB_LIMIT = 100, 460, 240


class Check:
    def __init__(self, folder, gpus, simulates):
        self._folder, self._gpus, self._simulates = folder, gpus, simulates
        self._deadline = time.monotonic() + _LIMIT
        # Each case's title, and why it failed, if it did.
        self.failures = {}
        # Likewise for those that cannot run here.
        self.skips = {}
        # In seconds, apart from those of memory.
        self.figures = {}

    def run_cases(self, names):
        """A failure ends the job, so the cases after it get a new one."""
        ranks = min(max(2, self._gpus), 4)
        if self._gpus == 1 and "own_gpu_only" in names:
            self.skips[CASES["own_gpu_only"]] = "it needs two GPUs"
            names = [name for name in names if name != "own_gpu_only"]
        while names:
            run = self._run(launch(ranks), "cases", ranks=ranks, cases=names)
            passed = [each["name"] for each in run.reports("passed")]
            # A job that fails on its way out counts against its last case.
            last = next((name for name in names if passed.count(name) < ranks), names[-1])
            *sound, _ = names[: names.index(last) + 1]
            for name in sound:
                self._note(CASES[name], run, "")
            lacking = "not all ranks passed" if passed.count(last) < ranks else ""
            self._note(CASES[last], run, run.failure or lacking)
            names = names[len(sound) + 1 :]

    def run_faults(self, faults):
        options = dict.fromkeys(faults.options, True) | {"events": [e[:2] for e in faults.events]}
        launcher = launch(3, "--min-np=2", *faults.flags, apart=faults.apart)
        run = self._run(launcher, "trainer", ranks=3, **options)
        self._judge(faults.title, run, 3, ".*?".join(said for *_, said in faults.events))

    def run_framework(self, name):
        """Compares it with an undisturbed job on the host."""
        title, module = FRAMEWORKS[name]
        if not importlib.util.find_spec(package := module.partition(".")[0]):
            self.skips[title] = f"{package} is not installed"
            return
        # These take the GPU of their local rank. On a real one, importing them may start CUDA.
        preloaded = f"torch,{module}" if self._simulates else "torch"
        launcher = launch(2, "--min-np=2", apart=self._gpus == 1, preloaded=preloaded)
        options = {"ranks": 2, "script": f"{name}_job", "sets_device": False}
        run = self._run(launcher, "frameworks", **options)
        if not run.failure:
            run = self._run(launcher, "frameworks", reference=str(run.folder), **options)
        self._judge(title, run, 2, "training on 2 ranks after a fault")

    def run_timing(self):
        ranks = 2 if self._simulates else max(2, self._gpus)
        own = self._run(launch(ranks, f"--min-np={ranks}"), "timing", ranks=ranks)
        self._note("Timing Shoal", own, own.failure)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--max-restarts=1"]
        peer = self._run(torchrun, "timing", ranks=ranks, is_peer=True)
        lacking = "" if "restart" in self.figures else "it failed before its kill"
        self._note("Timing torchrun", peer, peer.failure or lacking)

    def _run(self, launcher, module, **options):
        left = max(1, self._deadline - time.monotonic())
        limit = _SIMULATED_JOB_LIMIT if self._simulates else min(_JOB_LIMIT, left)
        run = Run(self._folder, launcher, module, options, simulates=self._simulates, limit=limit)
        self.figures |= {each["name"]: each["value"] for each in run.reports("figure")}
        return run

    def _judge(self, title, run, ranks, story):
        if len(run.reports("verified")) < ranks:
            problem = "not all ranks ended with the right weights"
        else:
            problem = "" if re.search(story, run.output, re.S) else f"it never said {story}"
        self._note(title, run, run.failure or problem)

    def _note(self, title, run, failure):
        self.failures[title] = failure
        print(f"{'FAILED' if failure else 'passed'}: {title}", file=sys.stderr, flush=True)
        if failure:
            print(*run.output.splitlines()[-80:], sep="\n", file=sys.stderr, flush=True)


def comparisons(figures):
    """Yields what is measured, Shoal's figure, NCCL's, the target, and whether that is met."""

    def have(*names):
        return all(name in figures for name in names)

    def ms(name):
        return f"{1000 * figures[name]:,.1f} ms" if have(name) else ""

    for name, title in [
        ("DistributedOptimizer", "A step with DistributedOptimizer"),
        ("step_done", "The same, with step_done()"),
        ("DDP", "A step with DDP"),
    ]:
        if have(name, "NCCL"):
            yield title, ms(name), ms("NCCL"), "within 2%", figures[name] <= 1.02 * figures["NCCL"]
    if have("recovery", "renewal"):
        is_met = figures["recovery"] <= figures["renewal"] + 0.1
        target = f"100 ms over an abort and set-up, which take {ms('renewal')}"
        yield "A kill to the next step", ms("recovery"), ms("restart"), target, is_met
    if have("commit", "step_done"):
        cost, interval = figures["commit"] - figures["step_done"], Settings().commit_interval
        found = f"{1000 * cost:,.1f} ms"
        yield "A commit", found, "", f"2% of {interval:g} s", cost <= 0.02 * interval
    if have("commit peak", "alone peak"):
        extra = (figures["commit peak"] - figures["alone peak"]) / 2**20
        yield "Tensors beyond one process's", f"{extra:,.1f} MiB", "", "128 MiB", extra <= 128


def show(check, simulates):
    results = Table("Case", "Result", box=box.MARKDOWN)
    for title, failure in check.failures.items():
        results.add_row(title, f"FAILED: {failure}" if failure else "passed")
    for title, reason in check.skips.items():
        results.add_row(title, f"not run: {reason}")
    peer = "Gloo" if simulates else "NCCL"
    times = Table("", "Shoal", f"{peer} under torchrun", "Target", "", box=box.MARKDOWN)
    for *cells, is_met in comparisons(check.figures):
        times.add_row(*cells, "not judged" if simulates else "met" if is_met else "MISSED")
    Console(width=160, markup=False).print(results, *[times] * bool(times.rows))


def main():
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="use a simulated GPU")
    parser.add_argument(
        "--only", nargs="+", choices=NAMES, default=NAMES, metavar="CASE", help=", ".join(NAMES)
    )
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each job's output here")
    arguments = parser.parse_args()
    gpus = 3 if arguments.simulate else visible_gpus()
    if not gpus:
        sys.exit("gpu-check: CUDA sees no GPU. --simulate runs the cases on a simulated one.")
    started, names = time.monotonic(), [name for name in NAMES if name in arguments.only]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.logs or Path(scratch)).mkdir(parents=True, exist_ok=True)
        check = Check(folder.resolve(), gpus, arguments.simulate)
        check.run_cases([name for name in names if name in CASES])
        for name in filter(FAULTS.__contains__, names):
            check.run_faults(FAULTS[name])
        if "timing" in names:
            check.run_timing()
        for name in filter(FRAMEWORKS.__contains__, names):
            check.run_framework(name)
    show(check, arguments.simulate)
    failed, count = sum(map(bool, check.failures.values())), len(check.failures)
    where = "a simulated GPU, whose times mean nothing" if arguments.simulate else f"{gpus} GPU(s)"
    print(f"{count - failed} of {count} passed in {time.monotonic() - started:.0f} s, on {where}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
