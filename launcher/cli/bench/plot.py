"""Draws bandwidth against size, with a panel for each operation."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from shoal.launcher.cli.bench.report import describe_setup, describe_size
from shoal.launcher.cli.bench.runner import NAMES

_COLUMNS = 3
_STYLES = {"shoal": "o-", "mpi": "s--", "gloo": "^:", "nccl": "s--"}


def draw(report: dict[str, Any], path: Path) -> None:
    """The file's suffix chooses its format."""
    panels: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for result in report["results"]:
        if result["bytes"] and result["count"] == 1:
            panels[result["operation"]].append(result)
    columns, rows = min(_COLUMNS, len(panels)), -(-len(panels) // _COLUMNS)
    figure = Figure(figsize=(max(5, 3.6 * columns), 3.1 * rows), layout="constrained")
    figure.suptitle(describe_setup(report), parse_math=False)
    for number, (operation, results) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, number + 1, title=operation, xscale="log")
        results.sort(key=lambda each: each["bytes"])
        sizes = [each["bytes"] for each in results]
        for system in results[0]["systems"]:
            rates = [each["systems"][system]["algorithm_gb_per_s"] for each in results]
            axes.plot(sizes, rates, _STYLES[system], label=NAMES[system], markersize=4)
        axes.set_xticks(sizes, [describe_size(each, 1) for each in sizes], rotation=45, ha="right")
        axes.minorticks_off()
        axes.set(ylim=0, ylabel="GB/s" * (number % columns == 0))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
