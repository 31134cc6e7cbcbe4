"""One rank of `shoal bench tables`: `python -m shoal._bench.tables SYSTEM ROWS SECONDS`."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal.torch as hvd
from shoal.torch import ps

WIDTH, SAMPLES, IDS_PER_SAMPLE = 32, 256, 16
_FILLED_AT_ONCE = 1 << 16
_UNTRAINED_LOSS = 1.0
_WARM_UP = 50
# A prime, which spreads the frequent ids over the table.
_STRIDE = 15_485_863
# A weight and Adagrad's sum for each number.
_ROW_BYTES = 2 * WIDTH * torch.float32.itemsize


def _build(embedding: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    head = (nn.Flatten(), nn.Linear(WIDTH * IDS_PER_SAMPLE, 64), nn.ReLU(), nn.Linear(64, 1))
    return nn.Sequential(embedding, *head)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> float:
    optimizer.zero_grad()
    loss = (model(ids) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return float(loss.detach())


def _draw(rows: int, is_skewed: bool) -> Tensor:
    """A skewed id's chance falls as one over its rank, which is Zipf's law."""
    uniform = torch.rand(SAMPLES, IDS_PER_SAMPLE, dtype=torch.float64)
    return (rows**uniform).long() * _STRIDE % rows if is_skewed else (rows * uniform).long()


def _train(
    model: nn.Module, optimizer: torch.optim.Optimizer, rows: int, seconds: float
) -> dict[str, float]:
    """The job's samples per second, for each kind of ids."""

    def run(steps: int, is_skewed: bool) -> tuple[float, float]:
        batches = [_draw(rows, is_skewed) for _ in range(steps)]
        hvd.barrier()
        started = time.perf_counter()
        losses = [_step(model, optimizer, ids) for ids in batches]
        getattr(optimizer, "synchronize", lambda: None)()
        return max(hvd.allgather_object(time.perf_counter() - started)), losses[-1]

    torch.manual_seed(hvd.rank())
    rates = {}
    for kind in ("uniform", "skewed"):
        steps = _WARM_UP + int(seconds * _WARM_UP / run(_WARM_UP, kind == "skewed")[0])
        took, loss = run(steps, kind == "skewed")
        if not loss < _UNTRAINED_LOSS / 10:
            raise RuntimeError("the model has not learnt")
        rates[kind] = hvd.size() * SAMPLES * steps / took
    return rates


def _node_bytes() -> int:
    """The daemon's shared memory, and its and this worker's private memory."""
    daemon = psutil.Process(os.getppid())
    files = [
        each for each in Path(f"/proc/{daemon.pid}/fd").iterdir() if "memfd:" in os.readlink(each)
    ]
    memories = (each.memory_info() for each in (daemon, psutil.Process()))
    return sum(each.stat().st_blocks * 512 for each in files) + sum(
        m.rss - m.shared for m in memories
    )


def on_servers(rows: int, seconds: float) -> dict[str, float]:
    """Every row and its state exist, and are committed, before anything is timed."""
    table = ps.Embedding(WIDTH)
    model = _build(table)
    optimizer = ps.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters(), 0.01), model, "async"
    )
    before = _node_bytes()
    for ids in torch.arange(hvd.rank(), rows, hvd.size()).split(_FILLED_AT_ONCE):
        optimizer.zero_grad()
        (1e-6 * table(ids).sum()).backward()
        optimizer.step()
        optimizer.synchronize()

    def overhead() -> float:
        held = _ROW_BYTES * rows / hvd.size() * min(2, hvd.machine_size())
        return float(max(hvd.allgather_object(_node_bytes() - before)) / held)

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> dict[str, float]:
        rates = _train(model, optimizer, rows, seconds)
        peak = overhead()
        started = time.perf_counter()
        state.commit()
        took = time.perf_counter() - started
        return rates | {"commit_seconds": took, "memory_ratio": overhead(), "peak_ratio": peak}

    return train(hvd.elastic.TorchState(model, optimizer))


def replicated(rows: int, seconds: float) -> dict[str, float]:
    dist.init_process_group("gloo")
    table = nn.Embedding(rows, WIDTH, sparse=True, _weight=torch.empty(rows, WIDTH))
    nn.init.uniform_(table.weight, -0.05, 0.05, torch.Generator().manual_seed(0))
    model = nn.parallel.DistributedDataParallel(_build(table), init_sync=False)
    torch.sparse.check_sparse_tensor_invariants.disable()
    rates = _train(model, torch.optim.Adagrad(model.parameters(), 0.01), rows, seconds)
    dist.destroy_process_group()
    return rates


def main(system: str, rows: str, seconds: str) -> None:
    torch.set_num_threads(1)
    hvd.init()
    figures = (on_servers if system == "shoal" else replicated)(int(rows), float(seconds))
    if hvd.rank() == 0:
        print("figures:", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
