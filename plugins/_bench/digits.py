"""The example's training, as the timing benchmarks run it: `python -m … MODE FOLDER`."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, TensorDataset

import shoal.torch as hvd
from shoal._collectives import timeline
from shoal.torch import elastic

BATCH = 64
_CHECKPOINT_SECONDS = 1.0
_WARM_UP_STEPS = 16
_RUN_STEPS = 32


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._events = os.open(folder / "events", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        images, labels = torch.load(folder / "digits.pt")
        self.data = TensorDataset(images, labels, torch.arange(len(labels)))
        torch.manual_seed(0)
        convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1)]
        head = [nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)]
        model = nn.Sequential(*convolutions, nn.ReLU(), nn.MaxPool2d(2), *head)
        self.use(model.to(images.dtype), momentum=0.5)

    def use(self, model: nn.Module, momentum: float) -> None:
        self.model = model
        # Over a long run, Adam would magnify the rounding that a different split causes.
        self.sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=momentum)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.sgd, 0.9999)

    def log(self, kind: str, **facts: Any) -> None:
        event = {"kind": kind, "time": time.monotonic(), "pid": os.getpid(), **facts}
        os.write(self._events, json.dumps(event).encode() + b"\n")

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model(images), labels)

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def state(
        self, cap: int | None = None, optimizer: Any = None, **more: Any
    ) -> elastic.TorchState:
        hvd.init()
        optimizer = optimizer or hvd.DistributedOptimizer(self.sgd, self.model.named_parameters())
        sampler = elastic.GlobalBatchSampler(self.data, BATCH, cap)
        uses = torch.zeros(len(self.data))
        return elastic.TorchState(
            self.model,
            optimizer,
            sampler=sampler,
            schedule=self.schedule,
            uses=uses,
            misused=0,
            **more,
        )


def prepare(folder: Path, dtype: str) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images, dtype=getattr(torch, dtype)).unsqueeze(1) / 16
    torch.save((images, torch.tensor(digits.target)), folder / "digits.pt")


def train_ddp(bench: Bench, step_seconds: str = "0") -> None:
    """What a torchrun user writes: every worker restarts, from the script's own checkpoint."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # Without a prefix, a restarted worker may read the last attempt's addresses.
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    store = dist.PrefixStore(str(attempt), store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    parts: list[Any] = [bench.model, bench.sgd, bench.schedule]
    if (checkpoint := bench.folder / "checkpoint.pt").exists():
        for part, saved in zip(parts, torch.load(checkpoint), strict=True):
            part.load_state_dict(saved)
    model, saved_at = nn.parallel.DistributedDataParallel(bench.model), time.monotonic()
    where = {"generation": attempt + 1, "size": size}
    bench.log("member", rank=rank, **where)
    while True:
        images, labels, _ = bench.data[torch.randint(len(bench.data), (BATCH,))[rank::size]]
        bench.sgd.zero_grad()
        time.sleep(float(step_seconds))
        nn.functional.cross_entropy(model(images), labels).backward()
        bench.sgd.step()
        bench.schedule.step()
        if rank == 0:
            bench.log("step", step=bench.schedule.last_epoch, **where)
        if rank == 0 and time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
            torch.save([part.state_dict() for part in parts], checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
            saved_at = time.monotonic()


def time_steps(bench: Bench, pairs: str, step_seconds: str) -> None:
    """Epochs with and without the elastic sampler and `step_done`, in turns."""
    pause = float(step_seconds)
    work: Callable[[], None] = functools.partial(time.sleep, pause) if pause else lambda: None

    def plain(state: elastic.TorchState) -> None:
        order = torch.randperm(len(bench.data), generator=torch.Generator().manual_seed(0))
        shares = [batch[hvd.rank() :: hvd.size()].tolist() for batch in order.split(BATCH)]
        for images, labels, _ in DataLoader(bench.data, batch_sampler=shares):
            state.optimizer.zero_grad()
            work()
            bench.loss(images, labels).backward()
            state.optimizer.step()
            state.schedule.step()

    def resumable(state: elastic.TorchState) -> None:
        loader = DataLoader(bench.data, batch_sampler=state.sampler)
        for step in state.sampler.steps(loader, state.optimizer):
            state.optimizer.zero_grad()
            work()
            for (images, labels, _), weight in step:
                (bench.loss(images, labels) * weight).backward()
            state.optimizer.step()
            state.schedule.step()
            state.step_done()

    @elastic.run
    def measure(state: elastic.TorchState) -> None:
        seconds = {plain: 0.0, resumable: 0.0}
        plain(state)
        for number in range(int(pairs)):
            for epoch in (plain, resumable) if number % 2 else (resumable, plain):
                started = time.perf_counter()
                epoch(state)
                seconds[epoch] += time.perf_counter() - started
        steps = int(pairs) * state.sampler.steps_per_epoch
        bench.log("times", plain=seconds[plain] / steps, elastic=seconds[resumable] / steps)

    measure(bench.state())


def time_watching(bench: Bench, rounds: str) -> None:
    """Short runs of steps with no statistics, with them, and with the timeline too, in turns."""
    seconds: dict[str, list[float]] = {"bare": [], "statistics": [], "timeline": []}
    optimizer = bench.state().optimizer
    tables = (optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks)
    hooks = [dict(each) for each in tables]
    images, labels, _ = bench.data[hvd.rank() : BATCH : hvd.size()]

    def time_steps(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            bench.loss(images, labels).backward()
            optimizer.step()
        return (time.perf_counter() - started) / count

    for number in range(3 * int(rounds)):
        kind = list(seconds)[(number + number // 3) % 3]
        for table, usual in zip(tables, hooks, strict=True):
            table.clear()
            table.update({} if kind == "bare" else usual)
        if kind == "timeline":
            timeline._start(str(bench.folder / f"trace{hvd.rank()}.json"), hvd.rank(), False, False)
        hvd.barrier()
        # A job starts its trace once. These steps' events are written during the timed ones.
        time_steps(_WARM_UP_STEPS)
        seconds[kind].append(time_steps(_RUN_STEPS))
        hvd.stop_timeline()
    ratios = {
        kind: statistics.median(a / b for a, b in zip(seconds[kind], seconds["bare"], strict=True))
        for kind in ("statistics", "timeline")
    }
    bench.log("times", plain=statistics.median(seconds["bare"]), **ratios)


def time_commits(bench: Bench, megabytes: str) -> None:
    tensors = [torch.ones(int(megabytes) * 2500) for _ in range(100)]
    copies = [torch.ones_like(tensor) for tensor in tensors]

    @elastic.run
    def measure(state: elastic.TorchState) -> None:
        samples: dict[str, list[float]] = {"plain": [], "elastic": []}
        actions = {"plain": lambda: torch._foreach_copy_(copies, tensors), "elastic": state.commit}
        for _ in range(15):
            for name, action in actions.items():
                started = time.perf_counter()
                action()
                samples[name].append(time.perf_counter() - started)
        held = Path(f"/proc/{os.getppid()}/fd").iterdir()
        buffers = sum("shoal-commit" in os.path.realpath(each) for each in held)
        medians = {name: statistics.median(times[4:]) for name, times in samples.items()}
        bench.log("times", copies=buffers, **medians)

    hvd.init()
    measure(elastic.TorchState(tensors=tensors))


if __name__ == "__main__":
    mode, where, *rest = sys.argv[1:]
    if mode == "prepare":
        prepare(Path(where), *rest)
    else:
        globals()[mode](Bench(Path(where)), *rest)
