"""`shoal bench nodes`: how a small allreduce's cost for the busiest daemon grows with the job."""

import argparse
import json

from shoal.launcher.cli.bench import runner

_FEW, _MANY = 4, 32
# Processor time is counted in steps of 10 ms.
_CALLS_PER_ROUND = 1000


def main(arguments: argparse.Namespace) -> int:
    figures = {}
    for count in (_FEW, arguments.num_proc or _MANY):
        hosts = ",".join(f"127.0.{node // 250}.{node % 250 + 1}:1" for node in range(count))
        worker = ["shoal._bench.nodes", str(_CALLS_PER_ROUND * arguments.rounds)]
        output = runner.run("shoal", runner.Setup(count, hosts, "cpu", 0), worker)
        figures[count] = json.loads(output.rpartition("figures:")[2])
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return 0
    for count, each in figures.items():
        busiest = each["busiest_daemon"]
        print(
            f"{count:3} logical nodes: an allreduce of 4 KiB takes {1e6 * each['call']:,.0f} µs, "
            f"and {1e6 * busiest:,.0f} µs of the busiest daemon's processor time, "
            f"{busiest / figures[_FEW]['busiest_daemon']:.2f} times that at {_FEW}"
        )
    return 0
