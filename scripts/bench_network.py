"""What scripts/bench-network runs. It borrows the tests' hosts."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.network import Lab, add_hosts

LINK_BYTES_PER_SECOND = 1e9 / 8
# The least that each of two nodes can send, as a share of the tensor.
LEAST_SENT = {"allreduce": 1.0, "allgather": 0.5}
CONGESTION = "net.ipv4.tcp_congestion_control"
EIGHT_HOSTS = [f"node{number}" for number in range(8)]
DISTANT_HOSTS = ["east", "west"]


def measure(lab: Lab, hosts: Sequence[str], ranks: int, *flags: str) -> list[dict[str, Any]]:
    where = ["-np", str(len(hosts) * ranks), "-H", ",".join(f"{host}:{ranks}" for host in hosts)]
    # Each host also has a bridge of the same address, as with Docker, on which Open MPI would hang.
    subnet = "OMPI_MCA_btl_tcp_if_include=10.213.0.0/24"
    command = lab.on("head", "env", subnet, "shoal", "bench", "--json", *where, *flags)
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    results: list[dict[str, Any]] = json.loads(output)["results"]
    return results


def show(setting: str, result: dict[str, Any], is_shaped: bool) -> None:
    shoal, gloo = (result["systems"][name]["latency_us"] for name in ("shoal", "gloo"))
    line = (
        f"{setting}, {result['operation']} of {result['count']} x {result['bytes']:,} B: "
        f"Shoal {shoal:,.0f} µs, Gloo {gloo:,.0f} µs, speed-up {gloo / shoal:.2f}"
    )
    if "mpi" in result["systems"]:
        line += f"; Open MPI {result['systems']['mpi']['latency_us']:,.0f} µs"
    if is_shaped:
        least = result["bytes"] * LEAST_SENT[result["operation"]] / LINK_BYTES_PER_SECOND
        line += f", {least * 1e6 / shoal:.0%} of the link"
    print(line, flush=True)


def collectives(lab: Lab) -> None:
    flags = ["--ops=allreduce,nonblocking,train", "--sizes=4K,1M,16M,64M", "--peers=gloo,mpi"]
    for result in measure(lab, "ab", 1, *flags):
        show("2 x 1 ranks, unshaped", result, is_shaped=False)
    with lab.shaped("a", "1gbit"), lab.shaped("b", "1gbit"):
        flags = ["--ops=allreduce,allgather", "--sizes=64M", "--rounds=2"]
        for result in measure(lab, "ab", 4, *flags):
            show("2 x 4 ranks, 1 Gbit/s", result, is_shaped=True)


def eight(lab: Lab) -> None:
    for result in measure(
        lab, EIGHT_HOSTS, 1, "--ops=allreduce", "--sizes=4K,1M,16M", "--rounds=2"
    ):
        show("8 x 1 ranks, unshaped", result, is_shaped=False)


def distant(lab: Lab) -> None:
    """Small buffers hold each connection to a part of the link, as a cloud does."""
    for host in DISTANT_HOSTS:
        for buffer in ("rmem", "wmem"):
            limit = f"net.ipv4.tcp_{buffer}=4096 65536 {512 << 10}"
            subprocess.run(lab.on(host, "sysctl", "-qw", limit), check=True)
    lab.delay(DISTANT_HOSTS[0], 5)
    flags = ["--ops=allreduce,train", "--sizes=4K,1M,64M", "--rounds=1"]
    for result in measure(lab, DISTANT_HOSTS, 1, *flags):
        show("2 x 1 ranks, 10 ms apart", result, is_shaped=False)


def gossip(lab: Lab) -> None:
    with contextlib.ExitStack() as shaping:
        for host in EIGHT_HOSTS:
            shaping.enter_context(lab.shaped(host, "100mbit"))
        # A namespace starts with the machine's choice, and BBR leaves such a link partly idle.
        usual = Path("/proc/sys", CONGESTION.replace(".", "/")).read_text().strip()
        for algorithm in dict.fromkeys([usual, "reno"]):
            for host in EIGHT_HOSTS:
                subprocess.run(
                    lab.on(host, "sysctl", "-qw", f"{CONGESTION}={algorithm}"), check=True
                )
            for result in measure(lab, EIGHT_HOSTS, 1, "--ops=gossip", "--seconds=8", "--rounds=1"):
                show(f"8 x 1 ranks, 100 Mbit/s, {algorithm}", result, is_shaped=False)


def main() -> None:
    suites = {suite.__name__: suite for suite in (collectives, eight, gossip, distant)}
    if not set(sys.argv[1:]) <= suites.keys():
        sys.exit(f"usage: scripts/bench-network [{' | '.join(suites)}]")
    if reason := Lab.why_unavailable():
        sys.exit(reason)
    add_hosts(*EIGHT_HOSTS, *DISTANT_HOSTS)
    with Lab() as lab:
        for name in sys.argv[1:] or suites:
            suites[name](lab)


if __name__ == "__main__":
    main()
