"""Times one model's steps under Shoal, or under torchrun with no Shoal.

A simulated GPU shows only that this code runs. torchrun's ranks then use Gloo on the host.
"""

import gc
import os
import signal
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from devices import workers

WIDTH, ROWS, ROUNDS, STEPS = (64, 4, 1, 2) if workers.IS_SIMULATED else (2048, 16384, 5, 4)


def build(device):
    layers = [each for _ in range(8) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    model = nn.Sequential(*layers).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def finish(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure(name, model, optimizer, device, after_step=lambda: None):
    """Reports the median of the rounds after the first."""
    batch, times = torch.randn(ROWS, WIDTH).to(device), []
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            after_step()
        finish(device)
        times.append((time.perf_counter() - started) / STEPS)
    if dist.get_rank() == 0:
        workers.report("figure", name=name, value=statistics.median(times[1:]))
        workers.report("figure", name=f"{name} peak", value=torch.cuda.max_memory_allocated())


def measure_ddp(name, device):
    model, optimizer = build(device)
    measure(name, DistributedDataParallel(model), optimizer, device)


def under_shoal(gpu):
    import shoal.torch as hvd
    from shoal.torch import elastic

    @elastic.run
    def train(state):
        def commit():
            """As the timer does. The next update waits for the copies."""
            state.step_done()
            state._commit(may_lag=True)

        timed = state.model, state.optimizer, gpu
        measure("DistributedOptimizer", *timed)
        measure("step_done", *timed, state.step_done)
        measure("commit", *timed, commit)

    hvd.init()
    dist.init_process_group("shoal")
    measure("alone", *build(gpu), gpu)
    measure_ddp("DDP", gpu)
    model, optimizer = build(gpu)
    train(elastic.TorchState(model, hvd.DistributedOptimizer(optimizer, model.named_parameters())))


def under_torchrun(gpu):
    device, backend = (torch.device("cpu"), "gloo") if workers.IS_SIMULATED else (gpu, "nccl")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, size, restarts = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
    )
    # torchrun's own store would still hold the dead ranks' addresses.
    store = dist.FileStore(f"store-{restarts}", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)

    def reduce(group):
        dist.all_reduce(torch.ones(1 << 18, device=device), group=group)
        finish(device)

    if restarts:
        reduce(None)
        if rank == 0:
            workers.report_recovery("restart")
        dist.destroy_process_group()
        return
    measure_ddp("NCCL", device)
    # Between two ranks, as many as survive the kill that Shoal's recovery is timed on.
    old = dist.new_group([0, 1])
    if rank < 2:
        reduce(old)
    started = time.perf_counter()
    if rank < 2:
        dist.distributed_c10d._abort_process_group(old)
    new = dist.new_group([0, 1])
    if rank < 2:
        reduce(new)
    if rank == 0:
        workers.report("figure", name="renewal", value=time.perf_counter() - started)
    reduce(None)
    if rank == 0:
        workers.note_kill()
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()


if __name__ == "__main__":
    gpu, options = workers.start()
    torch.set_float32_matmul_precision("high")
    (under_torchrun if options.get("is_peer") else under_shoal)(gpu)
