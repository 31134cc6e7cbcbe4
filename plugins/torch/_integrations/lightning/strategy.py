"""Makes Lightning's DDPStrategy follow the job's ranks, and lets a newcomer set up by itself."""

import contextlib
import csv
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import wrapt
from torch._C._distributed_c10d import HashStore

from shoal._collectives import session
from shoal._elastic.loop import is_running
from shoal.torch._integrations.lightning import batches, saves

_Base: Any = object


@dataclass
class _Own:
    """Where this process stands, over all its trainers."""

    # A newcomer guesses it, until it has the state.
    start_size: int = 0
    has_trained: bool = False
    # Whether it is in the job, but not at the same place in the script as the others.
    is_apart: bool = False


own = _Own()


def is_alone() -> bool:
    return own.is_apart or session.is_late()


class _Environment:
    """Over TorchElasticEnvironment. A process that is alone passes for the last starting rank."""

    def world_size(self) -> int:
        return own.start_size if is_alone() else session.size()

    def global_rank(self) -> int:
        return own.start_size - 1 if is_alone() else session.rank()

    def local_rank(self) -> int:
        return session.local_rank()

    def node_rank(self) -> int:
        return 1 if is_alone() else session.machine_rank()

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """The launcher decides how many ranks there are."""


class Elastic(_Base):  # type: ignore[misc]
    """Over DDPStrategy."""

    _pl: Any
    # Of the job's training data, while a newcomer makes its loader.
    batch_size = 0

    @property
    def root_device(self) -> Any:
        devices, number = self.parallel_devices, self.local_rank
        if devices[0].type == "cpu" or self.accelerator.auto_device_count() == 1:
            return devices[0]
        if number >= len(devices):
            raise ValueError(
                f"local rank {number} has no device, since Trainer was given {len(devices)}; "
                'give it devices="auto"'
            )
        return devices[number]

    @property
    def is_global_zero(self) -> bool:
        return bool(self._pl.utilities.rank_zero_only.rank == 0)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The protected fit counts batches as at the starting size."""
        is_dealt = self.lightning_module.trainer.training and (is_running() or not own.has_trained)
        size = own.start_size if is_dealt else self.world_size
        return {"num_replicas": size, "rank": self.global_rank % size}

    def process_dataloader(self, dataloader: Any) -> Any:
        if (sampler := batches.sampler_of(dataloader)) is not None:
            batches.aim(sampler, **self.distributed_sampler_kwargs)
            if self.batch_size:
                dataloader.batch_sampler.batch_size = self.batch_size
        return dataloader

    def set_world_ranks(self) -> None:
        self._pl.utilities.rank_zero_only.rank = 1 if is_alone() else session.rank()

    def setup_distributed(self) -> None:
        if not dist.is_initialized():
            has_store = session.is_elastic() or "MASTER_ADDR" in os.environ
            store = None if has_store else HashStore()
            rank, size = session.rank(), session.size()
            dist.init_process_group("shoal", store=store, rank=rank, world_size=size)
        super().setup_distributed()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if self.root_device.type == "cpu":  # As Lightning does on Gloo.
            for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
                loop.inference_mode = False

    def barrier(self, *args: Any, **options: Any) -> None:
        if not is_alone():
            super().barrier(*args, **options)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if is_alone() else super().broadcast(obj, src)

    def reduce(self, tensor: Any, *args: Any, **options: Any) -> Any:
        return tensor if is_alone() else super().reduce(tensor, *args, **options)

    def all_gather(self, tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
        if is_alone():
            return torch.stack([tensor] * self.world_size)
        return super().all_gather(tensor, *args, **options)

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        is_plain = type(self.checkpoint_io) is self._pl.plugins.TorchCheckpointIO
        if self.is_global_zero and is_plain and not ("://" in str(filepath) or storage_options):
            saves.save_whole(checkpoint, Path(filepath).expanduser())
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        was_apart, own.is_apart = own.is_apart, True
        self.set_world_ranks()
        try:
            yield
        finally:
            own.is_apart = was_apart
            self.set_world_ranks()


def install(pl: Any, connector: Any, strategy: Any) -> None:
    """The script may hold `strategy`, so it is changed in place."""
    session.init()
    own.start_size = own.start_size or session.size()
    strategy.__class__, environment = _prepare(pl)
    strategy.cluster_environment, strategy._start_method = environment(), "popen"
    connector.strategy = strategy
    connector._lazy_init_strategy()


@functools.cache
def _prepare(pl: Any) -> tuple[type, type]:
    """Makes the strategy's and the environment's class, and mends what bypasses them."""
    pl.trainer.connectors.data_connector._InfiniteBarrier = _barrier_after
    for owner, name, wrapper in (
        (pl.Trainer, "_run", functools.partial(_evaluate_alone, pl)),
        (pl.Trainer, "_run_sanity_check", lambda stock, *_: None if is_alone() else stock()),
        (pl.trainer.trainer._CheckpointConnector, "_select_ckpt_path", _select_checkpoint),
        (pl.loggers.csv_logs.ExperimentWriter, "_check_log_dir_exists", _keep_rows),
    ):
        wrapt.wrap_function_wrapper(owner, name, wrapper)
    bases = (_Environment, pl.trainer.connectors.accelerator_connector.TorchElasticEnvironment)
    # An object can change its class only if the first bases have the same layout.
    stock = pl.strategies.DDPStrategy
    strategy = type("DDPStrategy", (type("_", (stock,), {}), Elastic, stock), {"_pl": pl})
    return strategy, type("ShoalEnvironment", bases, {})


@contextlib.contextmanager
def _barrier_after() -> Iterator[None]:
    """Lightning's makes a Gloo group, in which a newcomer would wait for ever."""
    yield
    if dist.is_initialized() and not is_alone():
        dist.barrier()


def _evaluate_alone(
    pl: Any, stock: Callable[..., Any], trainer: Any, args: Any, options: Any
) -> Any:
    """A newcomer's script may need results. Metrics ask torch whether to communicate."""
    with contextlib.ExitStack() as patches:
        if is_alone() and trainer.state.fn != "fit" and isinstance(trainer.strategy, Elastic):
            trainer.strategy.setup_distributed()
            for owner, name, value in (
                (dist, "is_initialized", lambda: False),
                (trainer.strategy, "setup_distributed", lambda: None),
                (pl.strategies.ddp, "_sync_module_states", lambda module: None),
            ):
                patches.enter_context(mock.patch.object(owner, name, value))
        return stock(*args, **options)


def _select_checkpoint(stock: Callable[..., Any], connector: Any, args: Any, options: Any) -> Any:
    """A newcomer's state comes from the others, who may be replacing that checkpoint."""
    return None if session.is_late() and args[0] == "fit" else stock(*args, **options)


def _keep_rows(stock: Callable[[], None], writer: Any, args: Any, options: Any) -> None:
    """A new CSV writer would delete what the last rank 0 has logged."""
    if not (own.has_trained or session.settings().state_dir):
        stock()
    elif writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
