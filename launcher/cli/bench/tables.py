"""`shoal bench tables`: a large embedding on the servers, beside DistributedDataParallel."""

import argparse
import json
import statistics
import sys

from shoal.launcher.cli.bench import runner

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
        print(f"{name}:")
        for kind in ("uniform", "skewed"):
            speed_up = each[kind] / figures["Gloo"][kind]
            print(f"  {kind} ids: {each[kind]:,.0f} samples/s, {speed_up:.2f} times Gloo's")
        if "memory_ratio" in each:
            print(f"  the commit after both: {each['commit_seconds']:.2f} s")
            print(f"  a node's memory before it: {each['peak_ratio']:.2f} times its rows")
            print(f"  and after it: {each['memory_ratio']:.2f} times")
    return 0
