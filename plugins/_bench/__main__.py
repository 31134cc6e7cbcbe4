"""One rank of a benchmark: `python -m shoal._bench BACKEND REQUEST`."""

import json
import os
import sys
import time

import torch

from shoal._bench.backends import BACKENDS, Backend, Call
from shoal._bench.cases import CASES
from shoal.runtime.devices import gpus, streams

_SAMPLES = 5


def measure(backend: Backend, call: Call, seconds: float) -> list[float]:
    """Seconds per call on the slowest rank, for each of several batches of calls."""
    barrier = backend.barrier()
    elapsed = torch.zeros(1, dtype=torch.float64)
    gather_elapsed = backend.allgather(elapsed)

    def finish_queued_work() -> None:
        if elapsed.is_cuda:
            streams.wait_for_all(elapsed.device)

    def time_batch(calls: int) -> float:
        barrier()
        finish_queued_work()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        finish_queued_work()
        elapsed[0] = time.perf_counter() - started
        return float(gather_elapsed().max())

    # Finding the batch size is the warm-up too.
    calls = 1
    time_batch(calls)
    while (took := time_batch(calls)) < seconds / _SAMPLES / 2:
        calls = max(2 * calls, min(10 * calls, int(calls * seconds / _SAMPLES / took)))
    return [time_batch(calls) / calls for _ in range(_SAMPLES)]


def measure_unevenly(backend: Backend, call: Call, seconds: float) -> list[float]:
    """For ranks that do not wait for each other: the job's seconds per call and rank."""
    rate = torch.zeros(1, dtype=torch.float64)
    gather_rates, samples = backend.allgather(rate), []
    for _ in range(_SAMPLES):
        backend.barrier()()
        calls, started = 0, time.perf_counter()
        while (took := time.perf_counter() - started) < seconds:
            call()
            calls += 1
        rate[0] = calls / took
        samples.append(1 / float(gather_rates().mean()))
    return samples


def main(backend_name: str, request_text: str) -> None:
    torch.set_num_threads(1)
    request = json.loads(request_text)
    if request["device"] == "cuda":
        gpus.make_current(torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.set_default_device("cuda")
    backend = BACKENDS[backend_name]()
    for case in request["cases"]:
        try:
            call = CASES[case["operation"]](backend, case["bytes"], case["count"])
        except Exception as error:
            error.add_note(f"while measuring {case} on {backend_name}")
            raise
        is_uneven = (backend_name, case["operation"]) == ("shoal", "straggler")
        samples = (measure_unevenly if is_uneven else measure)(backend, call, request["seconds"])
        del call
        if backend.rank == 0:
            print("samples:", json.dumps(samples), flush=True)
    if torch.distributed.is_initialized():
        backend.barrier()()
        torch.distributed.destroy_process_group()
    if backend_name == "gloo":
        # After FSDP its threads live on, and abort if they free a tensor while Python ends.
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
