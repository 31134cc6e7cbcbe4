"""The ranks of `shoal bench data`: `python -m shoal._bench.data MODE ARGUMENTS...`."""

import itertools
import json
import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import shoal.torch as hvd
from shoal.torch import elastic

_BATCH = 8
_SHARDS, _SHARD_LENGTH = 1000, 10_000
_STEPS_BETWEEN_KILLS = 30
_UNEVEN_BATCH, _SAMPLE_SECONDS, _SLOWDOWN = 72, 0.001, 4
_UNEVEN_STEPS = 120
_RUN_STEPS = 20


def _build(width: int = 8) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width))
    return model, torch.optim.SGD(model.parameters(), 0.001)


def _distributed(width: int = 8) -> tuple[nn.Module, torch.optim.Optimizer]:
    model, optimizer = _build(width)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())


def _loss(model: nn.Module, numbers: Tensor) -> Tensor:
    loss: Tensor = model(numbers.float().sin()[:, None]).square().mean()
    return loss


def _step(model: nn.Module, optimizer: Any, step: Iterator[tuple[Tensor, float]]) -> int:
    """Returns this rank's share."""
    optimizer.zero_grad()
    share = 0
    for numbers, weight in step:
        (_loss(model, numbers) * weight).backward()
        share += len(numbers) if weight else 0
    optimizer.step()
    return share


def _report(**figures: float) -> None:
    if hvd.rank() == 0:
        print("figures:", json.dumps(figures))


def _read_shard(number: int) -> Iterator[int]:
    """The slowest kind to resume: it has neither indices nor a state."""
    yield from range(number * _SHARD_LENGTH, (number + 1) * _SHARD_LENGTH)


def _stream(batch_size: int) -> elastic.GlobalBatchStream:
    return elastic.GlobalBatchStream(range(_SHARDS), batch_size, read=_read_shard)


def skip(batches: str, path: str) -> None:
    """Saves a stream's state after so many batches. Larger ones get there sooner."""
    steps = 100
    stream = _stream(_BATCH * int(batches) // steps)
    for step in itertools.islice(stream.steps(stream, _distributed()[1]), steps):
        list(step)
    Path(path).write_bytes(pickle.dumps(stream.state_dict() | {"batch_size": _BATCH}))
    _report()


def pause(kind: str, place: str, kills: str) -> None:
    """From the last step before each kill to the first after it, and the same for each join."""
    model, optimizer = _distributed()
    source: Any
    if kind == "sampler":
        numbers: Any = range(int(place))
        source = elastic.GlobalBatchSampler(numbers, _BATCH)
        loader = DataLoader(numbers, batch_sampler=source)
    else:
        source = _stream(_BATCH)
        source.load_state_dict(pickle.loads(Path(place).read_bytes()))
        loader = source.loader()
    pauses: dict[str, list[float]] = {"kill": [], "join": []}
    full_size, latest, memory = hvd.size(), 0.0, 0

    @elastic.run
    def train(state: elastic.TorchState) -> None:
        nonlocal latest, memory
        epochs = (source.steps(loader, optimizer) for _ in itertools.count())
        for number, step in enumerate(itertools.chain.from_iterable(epochs)):
            _step(model, optimizer, step)
            if latest and not number:
                pauses["join" if hvd.size() >= full_size else "kill"].append(time.time() - latest)
            state.full_size = max(state.full_size, hvd.size())
            if number == _STEPS_BETWEEN_KILLS and hvd.size() == state.full_size:
                memory = max(memory, psutil.Process().memory_info().rss)
                if state.kills == int(kills):
                    return
                state.kills += 1
                state.commit()
                hvd.barrier()
                if hvd.rank() == hvd.size() - 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            latest = time.time()
            state.step_done()

    train(elastic.TorchState(model, optimizer, source=source, kills=0, full_size=0))
    if hvd.rank() == 0:
        _report(memory=memory, **{name: statistics.median(each) for name, each in pauses.items()})


def _work(samples: int) -> None:
    """A sleep stands for the work, so that the ranks need no core each."""
    time.sleep(samples * _SAMPLE_SECONDS * (_SLOWDOWN if hvd.rank() == 1 else 1))


class _SlowToLoad(Dataset[int]):
    def __getitems__(self, indices: list[int]) -> list[int]:
        _work(len(indices))
        return indices


def uneven(kind: str) -> None:
    """The mean step of the second half of a run, with rank 1 slow."""
    model, optimizer = _build()
    reducer: Any
    if kind != "loading":
        model.register_forward_pre_hook(lambda _, inputs: _work(len(inputs[0])))
    if kind == "ddp":
        torch.distributed.init_process_group("shoal")
        reducer = model = nn.parallel.DistributedDataParallel(model)
    else:
        reducer = optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    numbers: Any = range(10**6)
    source: Any = elastic.GlobalBatchSampler(numbers, _UNEVEN_BATCH, balance=kind != "equal")
    workers = int(kind in ("loading", "workers"))
    data = _SlowToLoad() if kind == "loading" else numbers
    loader = DataLoader(data, batch_sampler=source, num_workers=workers)
    if kind == "stream":
        source = _stream(_UNEVEN_BATCH)
        loader = source.loader()
    count, times, shares = _UNEVEN_STEPS // (4 if kind == "equal" else 1), [], []
    for step in itertools.islice(source.steps(loader, reducer), count):
        shares.append(_step(model, optimizer, step))
        times.append(time.perf_counter())
    together = list(zip(*hvd.allgather_object(shares), strict=True))
    changes = [at for at in range(1, count) if together[at] != together[at - 1]]
    _report(
        step=(times[-1] - times[count // 2 - 1]) / (count - count // 2),
        ideal=_UNEVEN_BATCH * _SAMPLE_SECONDS / (hvd.size() - 1 + 1 / _SLOWDOWN),
        changes=len(changes),
        last_change=max(changes, default=0),
    )


def even(width: str, seconds: str) -> None:
    """Runs of steps with and without balancing, in turns. With a width of 0 they do nothing."""
    model, optimizer = _distributed(max(1, int(width)))
    numbers: Any = range(10**9)
    runs = []
    for balance in (True, False):
        sampler = elastic.GlobalBatchSampler(numbers, 32 * hvd.size(), balance=balance)
        runs.append(sampler.steps(sampler, optimizer))
    times: list[list[float]] = [[], []]
    unequal, deadline = 0, time.monotonic() + float(seconds)
    while hvd.broadcast_object(len(times[0]) < 3 or time.monotonic() < deadline):
        for which in (0, 1) if len(times[0]) % 2 else (1, 0):
            started = time.perf_counter()
            for step in itertools.islice(runs[which], _RUN_STEPS):
                batches = ((torch.tensor(each), weight) for each, weight in step)
                if int(width):
                    unequal += _step(model, optimizer, batches) != 32
                else:
                    list(step)
            times[which].append((time.perf_counter() - started) / _RUN_STEPS)
    # A median would miss the few steps in which the ranks compare their times.
    added = [a - b for a, b in zip(*times, strict=True)][1:]
    _report(
        step=statistics.fmean(times[1][1:]),
        added=statistics.fmean(added),
        error=statistics.stdev(added) / len(added) ** 0.5,
        steps=_RUN_STEPS * len(times[0]),
        unequal=max(hvd.allgather_object(unequal)),
    )


if __name__ == "__main__":
    hvd.init()
    globals()[sys.argv[1]](*sys.argv[2:])
