"""The jobs that `shoal bench chaos` afflicts: `python -m … MODE FOLDER TRAINING`.

Workers append what happens to FOLDER/events, and stop after the epoch in which FOLDER/stop appears.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import shoal.torch as hvd
from shoal._bench.digits import BATCH, Bench
from shoal._collectives import session
from shoal.torch import elastic, ps

# Small enough that a job which has shrunk accumulates.
_MICRO_BATCH = 24
_SLOW_SECONDS, _SLOW_SAMPLE_SECONDS = 3.0, 0.003
_PIXELS, _SHADES, _WIDTH = 64, 17, 4


class _Shades(nn.Module):
    """Gives each shade of each pixel an id."""

    def forward(self, images: Tensor) -> Tensor:
        return (images.flatten(1) * (_SHADES - 1)).long() + _SHADES * torch.arange(_PIXELS)


class Plain:
    """Trains as one process would. Each kind also counts how often every sample is used."""

    micro_batch: int | None = _MICRO_BATCH

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)

    def step(self, optimizer: Any) -> None:
        optimizer.step()

    def distribute(self) -> torch.optim.Optimizer:
        return hvd.DistributedOptimizer(self.bench.sgd, self.bench.model.named_parameters())

    def prepare_reference(self) -> None:
        pass

    def count(self, numbers: Tensor) -> None:
        pass

    def miscounted(self, epochs: int) -> int:
        return 0

    def weights(self) -> Tensor:
        return self.bench.weights()

    def distance(self, weights: Tensor) -> float:
        """Of the job's weights from the reference's, which this process has."""
        return float((self._reference() - weights).abs().max())

    def _reference(self) -> Tensor:
        return self.bench.weights()


class Normalized(Plain):
    """With a grad scaler, and batch norm over the whole batch, whose statistics must match too."""

    micro_batch = None

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        layers = list(bench.model.children())
        self._norm = hvd.SyncBatchNorm(16, dtype=bench.data.tensors[0].dtype)
        bench.use(nn.Sequential(layers[0], self._norm, *layers[1:]), momentum=0.5)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=500)

    def step(self, optimizer: Any) -> None:
        self.scaler.scale(torch.zeros(()))  # This rank may not have had a sample yet.
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            self.scaler.step(optimizer)
        self.scaler.update()

    def weights(self) -> Tensor:
        return torch.cat([self.bench.weights(), *(each.view(-1) for each in self._norm.buffers())])

    _reference = weights


class Wide(Plain):
    """One of its gradients has a MiB in float64, and each step checks other such collectives."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        head = [nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)]
        model = nn.Sequential(*list(bench.model.children())[:-3], *head)
        bench.use(model.to(bench.data.tensors[0].dtype), momentum=0.5)
        # Kept, since malloc holds on to freed blocks of this size, which would look like a leak.
        self._shared = torch.empty(1 << 20)

    def step(self, optimizer: Any) -> None:
        size, rank = hvd.size(), hvd.rank()
        ranks = torch.arange(size, dtype=torch.float64).view(size, 1)
        # Rank s has s * size + r for rank r.
        own = (rank * size + ranks).repeat(1, 2**17 // size + 1)
        mine = ranks * size + rank
        pairs = [
            (hvd.alltoall(own), mine),
            (hvd.reducescatter(own, op=hvd.Sum), mine.sum()),
            (hvd.broadcast_(self._shared.fill_(rank + 1), 0), torch.ones(())),
        ]
        if not all(torch.equal(got, wanted.expand_as(got)) for got, wanted in pairs):
            (self.bench.folder / "wrong").touch()
        optimizer.step()

    def miscounted(self, epochs: int) -> int:
        """A wrong result fails the run as a misused sample does."""
        return int((self.bench.folder / "wrong").exists())


class Sharded(Plain):
    def distribute(self) -> torch.optim.Optimizer:
        return hvd.ShardedOptimizer(self.bench.sgd, self.bench.model.named_parameters())


class Gossip(Plain):
    def distribute(self) -> torch.optim.Optimizer:
        return hvd.DistributedAdaptWithCombineOptimizer(self.bench.sgd, self.bench.model)

    def distance(self, weights: Tensor) -> float:
        """No two runs take the same path, so this is the accuracy that the job falls short by."""
        reference = self._accuracy()
        nn.utils.vector_to_parameters(weights, self.bench.model.parameters())
        return max(0, reference - self._accuracy())

    def _accuracy(self) -> float:
        images, labels, _ = self.bench.data.tensors
        return float((self.bench.model(images).argmax(1) == labels).double().mean())


class Tables(Plain):
    """The model trains in the sync mode. A second table counts the samples, in the async mode."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(bench)
        self._dtype = bench.data.tensors[0].dtype
        self._table = ps.Embedding(_WIDTH, "shades", dtype=self._dtype)
        self._head = nn.Linear(_PIXELS * _WIDTH, 10, dtype=self._dtype)
        self._use(self._table)

    def distribute(self) -> torch.optim.Optimizer:
        self._counts = ps.Embedding(1, "counts", init_range=0)
        adding = torch.optim.SGD(self._counts.parameters(), 1, maximize=True)
        self._counter = ps.DistributedOptimizer(adding, self._counts, "async")
        return ps.DistributedOptimizer(self.bench.sgd, self.bench.model)

    def prepare_reference(self) -> None:
        self._use(nn.Embedding.from_pretrained(self._rows(), freeze=False))

    def count(self, numbers: Tensor) -> None:
        self._counter.zero_grad()
        self._counts(numbers).sum().backward()
        self._counter.step()

    def miscounted(self, epochs: int) -> int:
        self._counter.synchronize()
        return int((self._counts(torch.arange(len(self.bench.data))) != epochs).sum())

    def weights(self) -> Tensor:
        return torch.cat([self._rows().flatten(), self.bench.weights()])

    def _rows(self) -> Tensor:
        rows: Tensor = self._table(torch.arange(_PIXELS * _SHADES))
        return rows.detach()

    def _use(self, embedding: nn.Module) -> None:
        # With momentum, a dense reference would also move the rows that have no gradient.
        self.bench.use(nn.Sequential(_Shades(), embedding, nn.Flatten(), self._head), momentum=0)


def _hang(*_: object) -> None:
    """In C, holding the GIL."""
    mutex = ctypes.create_string_buffer(64)
    while True:
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


class _Ailments:
    """What the driver inflicts on a worker by a signal."""

    def __init__(self) -> None:
        self._must_flip, self._slow_until = False, 0.0
        signal.signal(signal.SIGUSR1, _hang)
        signal.signal(signal.SIGUSR2, self._flip_soon)
        signal.signal(signal.SIGRTMIN, self._slow_down)

    def suffer(self, model: nn.Module, samples: int) -> None:
        if self._must_flip:
            self._must_flip = False
            next(model.parameters()).data.view(-1).view(torch.uint8)[6] ^= 1
        if time.monotonic() < self._slow_until:
            time.sleep(samples * _SLOW_SAMPLE_SECONDS)

    def _flip_soon(self, *_: object) -> None:
        self._must_flip = True

    def _slow_down(self, *_: object) -> None:
        self._slow_until = time.monotonic() + _SLOW_SECONDS


def train(kind: Plain, step_seconds: str = "0", megabytes: str = "0") -> None:
    """A sleep stands for a larger model's work, and a frozen parameter for its size."""
    bench, results, ailments = kind.bench, dict[str, Any](), _Ailments()
    ballast = nn.Parameter(torch.ones(int(megabytes) * 125_000), requires_grad=False)
    if len(ballast):
        bench.model.register_parameter("ballast", ballast)
        bench.sgd.param_groups[0]["params"].append(ballast)

    @elastic.run
    def run(state: elastic.TorchState) -> None:
        where = {"generation": session.generation(), "size": hvd.size()}
        place = {"host": os.environ["HOROVOD_HOSTNAME"], "slot": hvd.local_rank()}
        bench.log("member", rank=hvd.rank(), daemon=os.getppid(), **place, **where)
        loader = DataLoader(bench.data, batch_sampler=state.sampler)
        if len(ballast) and ballast not in state.optimizer.state:
            state.optimizer.state[ballast]["momentum_buffer"] = torch.ones_like(ballast)
        while True:
            for step in state.sampler.steps(loader, state.optimizer):
                state.optimizer.zero_grad()
                used = torch.zeros_like(state.uses)
                time.sleep(float(step_seconds))
                for (images, labels, numbers), weight in step:
                    ailments.suffer(bench.model, len(numbers))
                    kind.scaler.scale(bench.loss(images, labels) * weight).backward()
                    # Padding has no weight.
                    used.index_add_(0, numbers, torch.ones(len(numbers)) * bool(weight))
                kind.count(used.nonzero().flatten())
                counting = hvd.allreduce_async_(used, name="uses", op=hvd.Sum)
                kind.step(state.optimizer)
                state.schedule.step()
                state.uses += hvd.wait(counting)
                if hvd.rank() == 0:
                    bench.log("step", step=state.schedule.last_epoch, **where)
                state.step_done()
            state.misused += int((state.uses != 1).sum())
            state.uses.zero_()
            if hvd.broadcast_object((bench.folder / "stop").exists()):
                misused = state.misused + kind.miscounted(state.sampler.epoch)
                results.update(epochs=state.sampler.epoch, misused=misused, weights=kind.weights())
                return

    run(bench.state(kind.micro_batch, kind.distribute(), scaler=kind.scaler))
    if hvd.rank() == 0:
        torch.save(results.pop("weights"), bench.folder / "weights.pt")
        bench.log("end", **results)


def compare(kind: Plain, epochs: str) -> None:
    """One process, on whole batches and the plain optimizer."""
    kind.prepare_reference()
    bench = kind.bench
    sampler = elastic.GlobalBatchSampler(bench.data, BATCH)
    for sampler.epoch in range(int(epochs)):
        for batch in sampler:
            bench.sgd.zero_grad()
            bench.loss(*bench.data[batch][:2]).backward()
            bench.sgd.step()
            bench.schedule.step()
    bench.log("comparison", difference=kind.distance(torch.load(bench.folder / "weights.pt")))


if __name__ == "__main__":
    mode, folder, training, *rest = sys.argv[1:]
    hvd.init()
    kinds = {
        "allreduce": Plain,
        "batchnorm": Normalized,
        "wide": Wide,
        "alltoall": Wide,
        "gossip": Gossip,
        "sharded": Sharded,
        "tables": Tables,
    }
    globals()[mode](kinds[training](Bench(Path(folder))), *rest)
