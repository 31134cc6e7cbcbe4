"""What scripts/bench-regions runs. It trains examples/language_model.py, on the tests' hosts."""

import argparse
import contextlib
import functools
import itertools
import re
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from shoal._collectives.codecs import Codec
from support.network import Lab, add_hosts
from support.ranks import logical_nodes

EXAMPLE = Path(__file__).parents[1] / "examples/language_model.py"
HOSTS = [f"node{number}" for number in range(4)]
# A packet between two hosts passes both their links, so a round trip takes four times this.
DELAY_MS = 25
KILL_PERIOD = 30
# Each method's steps, which take about equally long, and those between its reports.
RUNS = {"diloco": (1000, 50), "gossip": (170, 10), "allreduce": (110, 10)}
ON_SLOW_LINKS = ["--width=128", "--step-seconds=0.1"]


class Report(NamedTuple):
    step: float
    loss: float
    percent_computing: float
    seconds: float


def train(
    launch: Sequence[str], *flags: str, on_report: Callable[[Report], None] = lambda _: None
) -> list[Report]:
    command = [*launch, "--min-np=1", "--preload=torch", sys.executable, str(EXAMPLE), *flags]
    reports = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            if found := re.search(r"step (\d+): held-out loss (\S+), (\S+)% of (\S+) s", line):
                reports.append(Report(*map(float, found.groups())))
                on_report(reports[-1])
    if job.returncode:
        sys.exit(f"the job's status is {job.returncode}")
    return reports


def loss(options: argparse.Namespace) -> None:
    """An allreduce's result does not depend on the number of ranks, so one serves."""

    def final_losses(nodes: int, method: str) -> list[float]:
        launch = ["launch", "-H", logical_nodes([1] * nodes)]
        flags = [f"--method={method}", f"--steps={options.steps}", "--report-every=1000000"]
        return [train(launch, *flags, f"--seed={n}")[-1].loss for n in range(options.seeds)]

    plain = final_losses(1, "allreduce")
    print(
        f"held-out loss after {options.steps} steps, for each seed: allreduce {plain}", flush=True
    )
    for replicas in (2, 4):
        own = final_losses(replicas, "diloco")
        excess = statistics.mean(own) / statistics.mean(plain) - 1
        print(f"{replicas} replicas {own}, {excess:+.1%}", flush=True)


@contextlib.contextmanager
def hosts(names: Sequence[str], rate: str, delay_ms: int) -> Iterator[Lab]:
    if reason := Lab.why_unavailable():
        sys.exit(reason)
    add_hosts(*HOSTS)
    with Lab() as lab, contextlib.ExitStack() as shaping:
        for host in names:
            shaping.enter_context(lab.shaped(host, rate))
            if delay_ms:
                lab.delay(host, delay_ms)
        yield lab


def on(lab: Lab, names: Sequence[str]) -> list[str]:
    return list(lab.on("head", "launch", "-H", ",".join(f"{host}:1" for host in names)))


def link(options: argparse.Namespace) -> None:
    """Bytes are counted on the wire, from the first report to the last before the end."""
    curves, sent = {}, list[int]()
    with hosts(HOSTS, "100mbit", DELAY_MS) as lab:
        for method, (steps, every) in RUNS.items():
            sent.clear()
            curves[method] = first, *_, late, last = train(
                on(lab, HOSTS),
                *(*ON_SLOW_LINKS, f"--method={method}", f"--steps={steps}"),
                f"--report-every={every}",
                on_report=lambda _: sent.append(sum(map(lab.bytes_sent, HOSTS))),
            )
            in_a_step = (sent[-2] - sent[0]) / (late.step - first.step)
            print(f"{method}: {last}, {in_a_step / 1e3:,.1f} kB in a step", flush=True)
    if options.plot:
        plot(curves, options.plot)


def plot(curves: dict[str, list[Report]], path: Path) -> None:
    import matplotlib.figure

    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = matplotlib.figure.Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for method, reports in curves.items():
        axes.plot([each.seconds for each in reports], [each.loss for each in reports], label=method)
    axes.set(xlabel="seconds", ylabel="held-out loss, in nats for each byte", xlim=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def kills(options: argparse.Namespace) -> None:
    """Rank 0 is spared, since it has the clock."""
    victims, killed = itertools.cycle(HOSTS[1:]), list[psutil.Process]()

    def kill_if_due(report: Report) -> None:
        if report.seconds >= KILL_PERIOD * (len(killed) + 0.5) and report.step < steps:
            # A worker is forked, so only its threads tell it from the process that forks it.
            processes = map(psutil.Process, lab.processes(next(victims)))
            killed.append(next(each for each in processes if "shoal-p2p" in thread_names(each)))
            killed[-1].kill()

    steps, every = RUNS["diloco"]
    flags = [*ON_SLOW_LINKS, f"--steps={steps}", f"--report-every={every}"]
    with hosts(HOSTS, "100mbit", DELAY_MS) as lab:
        *_, last = train(on(lab, HOSTS), *flags, on_report=kill_if_due)
    print(f"with {len(killed)} kills: {last}")


def thread_names(process: psutil.Process) -> list[str]:
    return [each.read_text().strip() for each in Path(f"/proc/{process.pid}/task").glob("*/comm")]


def allreduce(options: argparse.Namespace) -> None:
    with hosts(HOSTS[:2], "1gbit", 0) as lab:
        worker = [sys.executable, "-m", "shoal._bench.quantized"]
        subprocess.run([*on(lab, HOSTS[:2]), *worker], check=True)


def codecs(options: argparse.Namespace) -> None:
    values = np.random.default_rng(0).standard_normal(16 << 20, np.float32)
    other = np.zeros_like(values)
    work: dict[str, Callable[[], object]] = {"copy": functools.partial(np.copyto, other, values)}
    for codec in (Codec(8), Codec(4)):
        work |= {
            f"encode to {codec.bits} bits": functools.partial(codec.encode, values),
            f"the same with a residual, {codec.bits}": functools.partial(
                codec.encode, values, other
            ),
            f"decode {codec.bits} bits": functools.partial(
                codec.decode, codec.encode(values), other
            ),
        }
    for name, each in work.items():
        seconds = statistics.median(timeit.repeat(each, number=1, repeat=15))
        print(f"{name}: {values.nbytes / seconds / 1e9:.1f} GB/s of float32")


def main() -> None:
    suites = {suite.__name__: suite for suite in (loss, link, kills, allreduce, codecs)}
    parser = argparse.ArgumentParser(prog="scripts/bench-regions")
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--steps", type=int, default=3000, help="for loss")
    parser.add_argument("--seeds", type=int, default=3, help="for loss")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="for link")
    options = parser.parse_args()
    suites[options.suite](options)


if __name__ == "__main__":
    main()
