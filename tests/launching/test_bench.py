"""That the benchmark runs and reports. Its figures are judged by people, not by tests."""

import json

import pytest
import torch

from shoal._bench import cases


@pytest.mark.slow
def test_every_system_is_measured_and_compared(jobs):
    flags = ["--sizes", "4, 64KiB", "--rounds", "1", "--seconds", "0.01", "--json", "--plot"]
    report = json.loads(jobs.start("shoal", "bench", *flags).succeed(timeout=170).stdout)
    results = {(result["operation"], result["bytes"]): result for result in report["results"]}
    assert len(results) == 9
    assert set(results["train", 0]["speedup"]) == {"gloo"}
    assert all(word in (jobs.folder / "bench.svg").read_text() for word in ("Open MPI", "64 KiB"))
    gather = results["allgather", 65536]
    assert set(gather["systems"]) == {"shoal", "gloo", "mpi"}
    ours, theirs = gather["systems"]["shoal"], gather["systems"]["mpi"]
    assert gather["speedup"]["mpi"] == pytest.approx(theirs["latency_us"] / ours["latency_us"])
    assert ours["algorithm_gb_per_s"] == pytest.approx(65536 / ours["latency_us"] / 1000)
    assert ours["bus_gb_per_s"] == pytest.approx(ours["algorithm_gb_per_s"] / 2)


def test_the_table(jobs):
    flags = ["-np", "1", "--ops", "nonblocking", "--peers", "none", "--rounds", "1"]
    table = jobs.start("shoal", "bench", *flags).succeed().stdout
    assert "bus GB/s" in table
    assert "200 x 4 KiB" in table


@pytest.mark.parametrize(
    "operation",
    [
        "allreduce",
        "bfloat16",
        "broadcast",
        "allgather",
        "alltoall",
        "reducescatter",
        "neighbor",
        "train",
    ],
)
def test_a_wrong_result_is_caught(operation):
    class Idle:
        rank, size = 1, 2

        def allreduce(self, tensor):
            return lambda: torch.cat([tensor, tensor])

        broadcast = allgather = neighbor = alltoall = reducescatter = allreduce

        def distribute(self, model, how):
            return model, torch.optim.SGD(model.parameters())

    with pytest.raises(RuntimeError, match="wrong result"):
        cases.CASES[operation](Idle(), 4096, 1)
