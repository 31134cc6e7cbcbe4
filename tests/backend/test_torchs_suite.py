"""torch's own tests of a backend."""

import json
import sys

import pytest

from support.jobs import CHECKOUT

pytestmark = pytest.mark.slow


def test_what_torch_asks_of_gloo_on_the_cpu_holds(jobs):
    command = [sys.executable, "-m", "backend.torchs_suite", "shoal", jobs.folder]
    variables = {"PYTHONPATH": str(CHECKOUT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    flags = ["-np", "3", "--preload=torch,torch._dynamo"]
    jobs.start("launch", *flags, *command, env=variables).succeed(600)
    for rank in range(3):
        outcomes = json.loads((jobs.folder / f"{rank}.json").read_text())
        assert {n: each for n, each in outcomes.items() if each not in ("passed", "skipped")} == {}
        assert list(outcomes.values()).count("passed") >= 80
