"""Resets a job's connections and takes its network away, in a network namespace of its own."""

import contextlib
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from shoal.launcher.cli.bench.runner import BenchmarkError
from shoal.launcher.cli.bench.training import LAUNCH, Training

_MARKER = "SHOAL_BENCH_OWNS_NETWORK"
_UNSHARE = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
# A job may still finish the steps that were under way, so it is watched for this many seconds.
_AFTERMATH = 0.5
_HOSTS = ("127.0.0.1", "127.0.0.2")


def isolate() -> str:
    """Starts this command again in a private network. If it cannot, it returns the reason."""
    if _is_isolated():
        return ""
    if not all(map(shutil.which, ("unshare", "ip", "ss"))):
        return "they need unshare, ip and ss (Debian: util-linux iproute2)"
    if (trial := subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)).returncode:
        return trial.stderr.strip()
    command = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
    return os.execvpe(command[0], command, os.environ | {_MARKER: str(os.getpid())})


def reset_a_connection(job: Training, choices: random.Random) -> None:
    """One between two daemons, or two workers."""
    processes = {member[key] for member in job.members() for key in ("daemon", "pid")}
    for _ in range(100):
        ends = [
            (each.laddr.port, each.raddr.port)
            for pid in processes
            for each in psutil.Process(pid).net_connections("tcp")
            if each.status == psutil.CONN_ESTABLISHED and each.raddr
        ]
        near, far = choices.choice(sorted(end for end in ends if end[::-1] in ends))
        if _run("ss", "-KH", "state", "established", f"sport = :{near} and dport = :{far}"):
            return
    raise BenchmarkError("ss cannot reset connections; the kernel needs CONFIG_INET_DIAG_DESTROY")


def black_out(seconds: float) -> None:
    _run("ip", "link", "set", "lo", "down")
    time.sleep(seconds)
    _run("ip", "link", "set", "lo", "up")


def pause_since(job: Training, began: float) -> float:
    """The longest time without a step from then on, once the job is stepping again."""
    job.wait_until(lambda: job.events("step")[-1]["time"] > began + _AFTERMATH, "the next step")
    later = itertools.takewhile(lambda step: step["time"] > began, reversed(job.events("step")))
    times = [*(step["time"] for step in later), began]
    return float(max(last - first for last, first in itertools.pairwise(times)))


def reset_a_fixed_job(folder: Path, resets: int, seed: int) -> dict[str, Any]:
    """It must go on, or end and name both nodes. One that ends is started again."""
    choices, problems = random.Random(seed), list[str]()
    pauses, endings = list[float](), list[float]()
    launcher = [*LAUNCH, "--hosts", ",".join(f"{host}:1" for host in _HOSTS)]
    names = [f"{a} lost its connection to {b}" for a, b in itertools.permutations(_HOSTS)]
    while len(pauses) + len(endings) < resets and not problems:
        with Training(folder, launcher, "chaos.train", "allreduce") as job:
            job.wait_for_size(len(_HOSTS))
            with contextlib.suppress(BenchmarkError):
                while len(pauses) + len(endings) < resets:
                    began = time.monotonic()
                    reset_a_connection(job, choices)
                    pauses.append(pause_since(job, began))
                break
            endings.append(time.monotonic() - began)
            if job.process.poll() is None or not any(name in job.output() for name in names):
                problems.append(f"a job of fixed size did not say why it stopped:\n{job.output()}")
    return {"pauses": pauses, "endings": endings, "problems": problems}


def describe_fixed(figures: dict[str, Any]) -> str:
    pauses, endings = figures["pauses"], figures["endings"]
    return (
        f"resets in a job of fixed size: it went on after {len(pauses)}, with a median pause of "
        f"{1000 * statistics.median(pauses or [0]):,.0f} ms and a longest of "
        f"{1000 * max(pauses, default=0):,.0f} ms; it ended after {len(endings)}, "
        f"within {max(endings, default=0):.1f} s"
    )


def _is_isolated() -> bool:
    return os.environ.get(_MARKER) == str(os.getpid())


def _run(*command: str) -> str:
    assert _is_isolated(), "this network is not the benchmark's own"
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
