"""Turns samples into figures, and shows them."""

import statistics
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shoal.launcher.cli.bench.cases import Case
from shoal.launcher.cli.bench.runner import NAMES


def summarize(case: Case, samples: dict[str, list[float]], ranks: int) -> dict[str, Any]:
    """A speed-up is the peer's median time divided by Shoal's."""
    medians = {system: statistics.median(times) for system, times in samples.items()}
    systems = {}
    for system, seconds in medians.items():
        bandwidth = case.bytes * case.count / seconds / 1e9 if case.bytes else None
        systems[system] = {
            "latency_us": seconds * 1e6,
            "algorithm_gb_per_s": bandwidth,
            "bus_gb_per_s": bandwidth and bandwidth * case.bus_factor(ranks),
        }
    return {
        "operation": case.operation,
        "bytes": case.bytes,
        "count": case.count,
        "systems": systems,
        "speedup": {peer: medians[peer] / medians["shoal"] for peer in medians if peer != "shoal"},
    }


def describe_setup(report: dict[str, Any]) -> str:
    place = report["hosts"] or f"{report['cores']} cores"
    how = "CUDA" if report["device"] == "cuda" else f"{report['instruction_set']} kernels"
    return f"{report['ranks']} ranks on {place}, float32, {how}"


def print_table(report: dict[str, Any]) -> None:
    table = Table(
        title=Text(describe_setup(report)),
        caption="Speed-up: that system's time divided by Shoal's.",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
    for heading in ("operation", "size", "system", "µs", "alg GB/s", "bus GB/s", "speed-up"):
        table.add_column(heading, justify="left" if heading in ("operation", "system") else "right")
    for result in report["results"]:
        lead = [result["operation"], describe_size(result["bytes"], result["count"])]
        for system, figures in result["systems"].items():
            values = [*figures.values(), result["speedup"].get(system)]
            table.add_row(*lead, NAMES[system], *map(_figure, values))
            lead = ["", ""]
    # A log is not wrapped to a terminal's width.
    Console(width=None if sys.stdout.isatty() else 100).print(table)


def describe_size(size: int, count: int) -> str:
    units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")]
    text = next(f"{size // unit} {name}" for unit, name in units if size % unit == 0)
    return "" if size == 0 else text if count == 1 else f"{count} x {text}"


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3f}" if value < 0.1 else f"{value:.2f}"
