"""What scripts/bench-network runs. It borrows the tests' hosts."""

import json
import subprocess
import sys
from typing import Any

from support.network import Lab

LINK_BYTES_PER_SECOND = 1e9 / 8
# The least that each of two nodes can send, as a share of the tensor.
LEAST_SENT = {"allreduce": 1.0, "allgather": 0.5}


def measure(lab: Lab, ranks: int, *flags: str) -> list[dict[str, Any]]:
    where = ["-np", str(2 * ranks), "-H", f"a:{ranks},b:{ranks}"]
    command = lab.on("head", "shoal", "bench", "--json", *where, *flags)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    results: list[dict[str, Any]] = json.loads(output)["results"]
    return results


def show(setting: str, result: dict[str, Any], is_shaped: bool) -> None:
    shoal, gloo = (result["systems"][name]["latency_us"] for name in ("shoal", "gloo"))
    line = (
        f"{setting}, {result['operation']} of {result['count']} x {result['bytes']:,} B: "
        f"Shoal {shoal:,.0f} µs, Gloo {gloo:,.0f} µs, speed-up {gloo / shoal:.2f}"
    )
    if is_shaped:
        least = result["bytes"] * LEAST_SENT[result["operation"]] / LINK_BYTES_PER_SECOND
        line += f", {least * 1e6 / shoal:.0%} of the link"
    print(line, flush=True)


def main() -> None:
    if reason := Lab.why_unavailable():
        sys.exit(reason)
    with Lab() as lab:
        for result in measure(lab, 1, "--ops=allreduce,nonblocking", "--sizes=4K,1M,64M"):
            show("2 x 1 ranks, unshaped", result, is_shaped=False)
        with lab.shaped("a", "1gbit"), lab.shaped("b", "1gbit"):
            for result in measure(lab, 4, "--ops=allreduce,allgather", "--sizes=64M", "--rounds=2"):
                show("2 x 4 ranks, 1 Gbit/s", result, is_shaped=True)


if __name__ == "__main__":
    main()
