"""`shoal bench tables`: a large embedding on the servers, beside DistributedDataParallel."""

import argparse
import json
import statistics
import sys

from shoal.launcher.bench import runner

_HOSTS = "127.0.0.1:1,127.0.0.2:1"
# A step is short, so each run lasts this many times `--seconds`.
_STRETCH = 16


def tables(arguments: argparse.Namespace) -> int:
    setup = runner.Setup(
        arguments.num_proc or 2, arguments.hosts or _HOSTS, "cpu", arguments.seconds
    )
    cases = {
        "Shoal": ("shoal", arguments.rows),
        "Shoal, a tenth of the rows": ("shoal", max(1, arguments.rows // 10)),
        "Gloo": ("gloo", arguments.rows),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    for number in range(1, arguments.rounds + 1):
        for name, (system, rows) in cases.items():
            print(f"round {number} of {arguments.rounds}: {name}", file=sys.stderr)
            words = ["shoal._bench.tables", system, str(rows), str(_STRETCH * setup.seconds)]
            runs[name].append(
                json.loads(runner.run(system, setup, words).rpartition("figures:")[2])
            )
    figures = {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for name, each in runs.items()
    }
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return 0
    for name, each in figures.items():
        rate = each["samples_per_second"]
        line = f"{name}: {rate:,.0f} samples/s, {rate / figures['Gloo']['samples_per_second']:.2f} x Gloo"
        if "memory_ratio" in each:
            line += f"; memory {each['memory_ratio']:.2f} x its rows; commit {each['commit_seconds']:.2f} s"
        print(line)
    return 0
