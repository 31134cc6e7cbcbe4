"""Measure Shoal's collectives beside Gloo, Open MPI or NCCL, or its recovery beside torchrun."""

import argparse
import importlib.util
import json
import os
import re
import signal
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from shoal.launcher.base import values
from shoal.launcher.cli.bench import (
    coordinator,
    data,
    frameworks,
    nodes,
    recovery,
    report,
    restarts,
    runner,
    tables,
)
from shoal.launcher.cli.bench.cases import OPERATIONS, USUAL, Case, plan_cases
from shoal.launcher.cli.bench.soak import TRAININGS
from shoal.runtime import _core
from shoal.runtime.base.machine import usable_cores, visible_gpus

_PEERS = ("gloo", "mpi", "nccl")
_SUITES = {
    "coordinator": coordinator.main,
    "data": data.main,
    "frameworks": frameworks.main,
    "nodes": nodes.main,
    "restarts": restarts.main,
    "tables": tables.tables,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite",
        nargs="?",
        choices=[
            *("collectives", "chaos", "coordinator", "data", "elastic", "frameworks"),
            *("jax", "nodes", "restarts", "tables", "watching"),
        ],
        default="collectives",
        help="chaos trains through faults; coordinator simulates large jobs; "
        "data times large datasets, streams and a slow rank; "
        "elastic times steps, commits and the start; "
        "frameworks times Hugging Face's Trainer and Lightning beside torchrun; "
        "jax times jitted collectives beside mpi4jax and JAX's Gloo, and a kill; "
        "nodes times the busiest daemon at 4 logical nodes and at -np (default: 32); "
        "restarts kills a plain DDP script under Shoal and torchrun; "
        "tables trains a large embedding; watching times statistics and the timeline",
    )
    parser.add_argument(
        "-np",
        "--num-proc",
        type=values.process_count,
        metavar="N",
        help="the number of ranks (default: 2, and 16 for the start in elastic)",
    )
    parser.add_argument("-H", "--hosts", help="as for launch (default: this machine)")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="where the tensors lie"
    )
    parser.add_argument(
        "--ops",
        type=_choices(OPERATIONS),
        default=list(USUAL),
        metavar="LIST",
        help=f"some of {', '.join(OPERATIONS)} (default: those up to train)",
    )
    parser.add_argument(
        "--sizes",
        type=_sizes,
        default="4,4K,64K,1M,16M,64M",
        metavar="LIST",
        help="tensor sizes in bytes; K, M and G are powers of 1024 (default: %(default)s)",
    )
    parser.add_argument(
        "--counts",
        type=lambda text: list(map(values.positive_integer, values.comma_list(text))),
        default="200",
        metavar="LIST",
        help="how many tensors nonblocking has in flight (default: %(default)s)",
    )
    parser.add_argument(
        "--peers",
        type=_choices([*_PEERS, "none"]),
        metavar="LIST",
        help="some of gloo, mpi and nccl, or none (default: those that can run)",
    )
    parser.add_argument(
        "--rounds",
        type=values.positive_integer,
        default=3,
        metavar="N",
        help="how often the systems take turns, which evens out drift (default: %(default)s)",
    )
    parser.add_argument(
        "--seconds",
        type=values.non_negative,
        default=0.25,
        help="the time to spend on each case in each round (default: %(default)s)",
    )
    parser.add_argument(
        "--rows",
        type=values.positive_integer,
        default=10_000_000,
        metavar="N",
        help="in tables, the embedding's rows (default: %(default)s)",
    )
    parser.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const="bench.svg",
        metavar="FILE",
        help="also draw the curves (default: %(const)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument(
        "--training",
        choices=TRAININGS,
        default=TRAININGS[0],
        help="in chaos, how the job trains (default: %(default)s)",
    )
    parser.add_argument(
        "--minutes",
        type=values.non_negative,
        default=0,
        help="in chaos, go on with faults for this long, in place of --faults",
    )
    parser.add_argument(
        "--blackouts",
        type=lambda text: list(map(values.non_negative, values.comma_list(text))),
        default=[],
        metavar="SECONDS",
        help="in chaos, take the network away for each of these times, in place of --faults",
    )
    parser.add_argument(
        "--step-seconds",
        type=values.non_negative,
        default=0.05,
        metavar="SECONDS",
        help="for --kills and in elastic, a sleep in each step (default: %(default)s)",
    )
    for flag, default, meaning in [
        ("--megabytes", 0, "for --kills, further state; then only Shoal runs, on two nodes"),
        ("--faults", 100, "faults to train through"),
        ("--resets", 0, "connections to reset, in place of --faults"),
        ("--kills", 5, "workers to kill under each launcher, for timing; also in data"),
        ("--seed", 0, "the seed for the faults"),
    ]:
        text = f"in chaos, {meaning} (default: %(default)s)"
        parser.add_argument(flag, type=values.whole_number, default=default, metavar="N", help=text)


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    # Unwinding stops the job that is being measured.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if arguments.suite in ("collectives", "jax"):
            measure = _measure_jax if arguments.suite == "jax" else _measure_collectives
            return measure(parser, arguments)
        if suite := _SUITES.get(arguments.suite):
            return suite(arguments)
        if not importlib.util.find_spec("sklearn"):
            parser.error("the digits come with scikit-learn: pip install scikit-learn")
        suites = {"chaos": recovery.chaos, "elastic": recovery.costs, "watching": recovery.watching}
        return suites[arguments.suite](arguments)
    except runner.BenchmarkError as error:
        print(f"shoal: {error}", file=sys.stderr)
        return 1


def _measure_collectives(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    ranks = arguments.num_proc or 2
    setup = runner.Setup(ranks, arguments.hosts, arguments.device, arguments.seconds)
    if setup.device == "cuda" and not setup.hosts and (gpus := visible_gpus()) < ranks:
        parser.error(f"--device cuda needs a GPU for each of {ranks} ranks, but {gpus} are visible")
    usual = ["nccl"] if setup.device == "cuda" else ["gloo"] if setup.hosts else ["gloo", "mpi"]
    systems = ["shoal"]
    for peer in [peer for peer in _PEERS if peer in (arguments.peers or usual)]:
        if (reason := runner.why_unavailable(peer, setup)) is None:
            systems.append(peer)
        elif arguments.peers:
            parser.error(f"cannot measure {runner.NAMES[peer]}: {reason}")
        else:
            print(f"shoal: leaving out {runner.NAMES[peer]}: {reason}", file=sys.stderr)
    cases = plan_cases(arguments.ops, arguments.sizes, arguments.counts, ranks)
    if arguments.plot and (problem := _why_no_plot(arguments.plot, cases)):
        parser.error(f"cannot draw {arguments.plot}: {problem}")
    figures = _take_turns(systems, cases, setup, arguments.rounds)
    if arguments.json:
        print(json.dumps(figures, indent=2))
    else:
        report.print_table(figures)
    if arguments.plot:
        from shoal.launcher.cli.bench import plot

        plot.draw(figures, arguments.plot)
    return 0


def _measure_jax(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("jax", "optax"))):
        parser.error("this needs JAX and Optax: install Shoal with its extra [jax]")
    ranks, worker = arguments.num_proc or 2, "shoal._bench.jax_job"
    setup = runner.Setup(ranks, None, "cpu", arguments.seconds, worker=worker)
    peers = [each for each in ("gloo", "mpi") if each in (arguments.peers or _PEERS)]
    if "mpi" in peers and not importlib.util.find_spec("mpi4jax"):
        print("shoal: leaving out Open MPI: mpi4jax is not installed", file=sys.stderr)
        peers.remove("mpi")
    cases = [*plan_cases(["allreduce"], arguments.sizes, [], ranks), Case("step")]
    figures = _take_turns(["shoal", *peers], cases, setup, arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        request = json.dumps({"kills": max(1, arguments.kills), "folder": folder})
        elastic = runner.Setup(3, None, "cpu", 0, ("--min-np=1",))
        output = runner.run("shoal", elastic, [worker, "kills", request])
    usual, longest = figures["kill_seconds"] = json.loads(output.rpartition("figures:")[2])
    if arguments.json:
        print(json.dumps(figures, indent=2))
    else:
        report.print_table(figures)
        print(f"From a kill to the next step: {1000 * usual:.0f} ms, at most {1000 * longest:.0f}")
    return 0


def _why_no_plot(path: Path, cases: list[Case]) -> str | None:
    if not importlib.util.find_spec("matplotlib"):
        return "pip install matplotlib"
    if path.suffix.lower() not in (".svg", ".png", ".pdf") or not os.access(path.parent, os.W_OK):
        return "give an .svg, .png or .pdf file in a folder that can be written"
    return None if any(c.bytes and c.count == 1 for c in cases) else "no operation has sizes"


def _take_turns(
    systems: list[str], cases: list[Case], setup: runner.Setup, rounds: int
) -> dict[str, Any]:
    samples: dict[Case, dict[str, list[float]]] = {case: defaultdict(list) for case in cases}
    for number in range(1, rounds + 1):
        for system in systems:
            print(f"round {number} of {rounds}: {runner.NAMES[system]}", file=sys.stderr)
            measured = runner.measure(system, cases, setup)
            for case, times in measured.items():
                samples[case][system] += times
    return {
        "ranks": setup.ranks,
        "hosts": setup.hosts,
        "device": setup.device,
        "cores": usable_cores(),
        "instruction_set": _core.INSTRUCTION_SET,
        "results": [report.summarize(case, samples[case], setup.ranks) for case in cases],
    }


def _choices(allowed: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        chosen = values.comma_list(text.lower())
        for item in chosen:
            if item not in allowed:
                raise argparse.ArgumentTypeError(f"{item!r} is not one of {', '.join(allowed)}")
        return chosen

    return parse


def _sizes(text: str) -> list[int]:
    sizes = []
    for item in values.comma_list(text):
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([KMG])I?)?B?", item.upper())
        if not match:
            raise argparse.ArgumentTypeError(f"{item!r} is not a size such as 4096, 64K or 16MiB")
        sizes.append(int(float(match[1]) * 1024 ** " KMG".index(match[2] or " ")))
    return sizes
