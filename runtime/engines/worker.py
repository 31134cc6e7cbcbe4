"""Engines in the workers: the queue matches and orders, and each worker runs the operation."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.runtime import _core
from shoal.runtime.base.errors import HorovodInternalError, PeerLost
from shoal.runtime.base.settings import Settings
from shoal.runtime.base.threads import start_thread
from shoal.runtime.devices import gpus, streams
from shoal.runtime.engines.engine import AVERAGE, COMMON_DTYPES, SUM, Engine
from shoal.runtime.engines.fusion import Operation, run_fused
from shoal.runtime.engines.lateness import LatenessWatch
from shoal.runtime.engines.ledger import Entry, Ledger

# A rank that leaves has often finished an operation that is still completing here. This many
# seconds pass before such operations are failed.
_DRAIN_LIMIT = 5.0
# Seconds between looks at the GPU, for errors and hangs.
_LOOK_PERIOD = 0.05
# A connection that fails in so many generations in a row, before any plan is done, will not heal.
_MOST_FRUITLESS = 3
_fruitless = 0


class _Job:
    """The core calls this for the result, once the request has been ordered."""

    def __init__(
        self,
        operation: Operation,
        name: str | None,
        finish: Callable[[Tensor], object],
        ledger: Ledger | None,
    ) -> None:
        self.operation, self.name = operation, name
        self.result: futures.Future[tuple[Tensor, Entry | None]] = futures.Future()
        self.input_ready = streams.mark(operation.tensor.device) if ledger else None
        self._finish, self._ledger = finish, ledger

    def ready(self) -> bool:
        return self.result.done()

    def succeed(self, result: Tensor, entry: Entry | None) -> None:
        with contextlib.suppress(futures.InvalidStateError):  # The watchdog was first.
            self.result.set_result((result, entry))

    def __call__(self, _: None) -> object:
        tensor, entry = self.result.result()
        if self._ledger and entry and entry.end:
            self._ledger.note_use(entry.number)
            streams.follow(entry.end, tensor.device, [tensor])
        return self._finish(tensor)


class WorkerEngines:
    """One thread runs the plans, on a side stream for CUDA. A watchdog ends aborted waits."""

    def __init__(
        self,
        queue: _core.Queue,
        rank: int,
        local_rank: int,
        is_on_one_node: bool,
        settings: Settings,
        open_engine: Callable[[torch.device], Engine],
    ) -> None:
        self._queue, self._segment = queue, queue.segment
        self._rank, self._local_rank, self._is_on_one_node = rank, local_rank, is_on_one_node
        self._settings, self._open_engine = settings, open_engine
        self._engines: dict[str, Engine] = {}
        # These three are set at the first request for a GPU.
        self.ledger: Ledger | None = None
        self._gpu: torch.device | None = None
        self._lookout: threading.Thread | None = None
        self._gpu_lock = threading.Lock()
        # An error that a new generation would not mend.
        self.failure: Exception | None = None
        self._has_run_on_host = False
        self._seconds_awaited = 0.0
        self._tickets, self._gathers = itertools.count(), itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._leaving, self._aborted = threading.Event(), threading.Event()
        self._runner, self._watchdog = start_thread(self._serve), start_thread(self._watch)

    @staticmethod
    def can_run(operation: Operation) -> bool:
        """What engines cannot do as the core would goes through host memory instead."""
        tensor = operation.tensor
        scales = operation.op == AVERAGE or (operation.prescale, operation.postscale) != (1, 1)
        return tensor.dtype in COMMON_DTYPES and (tensor.is_floating_point() or not scales)

    def submit(
        self,
        operation: Operation,
        name: str | None,
        finish: Callable[[Tensor], object],
        blocking: bool,
    ) -> Any:
        tensor, ticket = operation.tensor, next(self._tickets)
        self._jobs[ticket] = job = _Job(operation, name, finish, self._ledger_for(tensor))
        alias = f"{str(tensor.dtype).removeprefix('torch.')} ({tensor.device.type} engine)"
        how = (operation.op, operation.prescale, operation.postscale, operation.root)
        try:
            return self._queue.delegate(
                operation.kind,
                tensor.shape,
                tensor.nbytes,
                *how,
                ticket,
                name,
                alias,
                job,
                blocking,
            )
        except (TypeError, ValueError, RuntimeError) as error:
            if not isinstance(error, HorovodInternalError):  # Then nothing was submitted.
                self._jobs.pop(ticket, None)
            raise

    def fill(self, contribution: _core.MissingContribution, alias: str, size: int, op: int) -> int:
        """Adds zeros to another rank's allreduce, and returns the handle."""
        dtype_name, device, _ = alias.split()
        zeros = torch.zeros(size, dtype=torch.uint8, device=gpus.place_for(device.lstrip("(")))
        operation = Operation(_core.Kind.ALLREDUCE, zeros.view(getattr(torch, dtype_name)), op)
        ticket = next(self._tickets)
        self._jobs[ticket] = job = _Job(operation, None, lambda _: None, self._ledger_for(zeros))
        try:
            return self._queue.fill(contribution, ticket, job)
        except ValueError:
            del self._jobs[ticket]
            raise

    def close(self) -> None:
        """Call this after the queue's `leave`."""
        global _fruitless
        self._runner.join(_DRAIN_LIMIT)
        self._leaving.set()
        self._watchdog.join()
        if self._gpu and self._lookout:
            self._lookout.join()
            # What is left on any stream, FSDP's too, must not write into restored tensors.
            with contextlib.suppress(RuntimeError):
                streams.wait_for_all(self._gpu)
        if self._has_got_on():
            _fruitless = 0
        if not self._runner.is_alive():
            for engine in self._engines.values():
                engine.close()

    def _ledger_for(self, tensor: Tensor) -> Ledger | None:
        if not tensor.is_cuda:
            return None
        with self._gpu_lock:
            if self._gpu is None:
                gpus.note_use(tensor.device)
                self._gpu = tensor.device
                self.ledger = Ledger(self._segment.abort_reason, self._is_on_one_node)
                self._lookout = start_thread(self._look_at_gpu)
        if tensor.device != self._gpu:
            raise ValueError(f"this rank's collectives use {self._gpu}, not {tensor.device}")
        return self.ledger

    def _serve(self) -> None:
        while entry := self._queue.next_delegated():
            tickets, to_run = entry
            jobs = [self._jobs[ticket] for ticket in tickets]
            try:
                with torch.no_grad():
                    if to_run and (some := [job for job in jobs if not job.input_ready]):
                        self._run_on_host(some)
                    if to_run and (some := [job for job in jobs if job.input_ready]):
                        self._run_on_gpu(some)
            except Exception as error:
                self._give_up(error)
                self._fail(jobs)
            for ticket in tickets:
                del self._jobs[ticket]
            jobs = some = []

    def _run_on_host(self, jobs: list[_Job]) -> None:
        engine = self._engine_for(jobs[0].operation.tensor.device)
        for index, result in run_fused(engine, [job.operation for job in jobs]):
            jobs[index].succeed(result, None)
        self._has_run_on_host = True

    def _run_on_gpu(self, jobs: list[_Job]) -> None:
        gpu, operations = self._gpu, [job.operation for job in jobs]
        assert gpu
        assert self.ledger
        gpus.make_current(gpu)
        with streams.aside(gpu, "collectives"):
            for job in jobs:
                assert job.input_ready
                streams.follow(job.input_ready, gpu, [job.operation.tensor])
            written = (
                each.tensor.untyped_storage().data_ptr() for each in operations if each.in_place
            )
            entry = self.ledger.open(_describe(jobs[0]), streams.mark(gpu), written)
            results = list(run_fused(self._engine_for(gpu), operations, self._gather_counts))
            entry.end = streams.mark(gpu)
        for index, result in results:
            jobs[index].succeed(result, entry)

    def _engine_for(self, device: torch.device) -> Engine:
        if device.type not in self._engines:
            self._engines[device.type] = engine = self._open_engine(device)
            if self._aborted.is_set():  # The watchdog may have missed it.
                engine.abort()
                raise PeerLost(self._segment.abort_reason())
        return self._engines[device.type]

    def _gather_counts(self, engine: Engine, count: int) -> list[int]:
        """Through the queue, since a number from the GPU would make the host wait for that."""
        counts, name = np.zeros(engine.size, np.int64), f"rows in allgather {next(self._gathers)}"
        counts[engine.rank] = count
        self._queue.allreduce(counts, counts, SUM, 1.0, 1.0, name, None, None, True)
        return list(map(int, counts))

    def _give_up(self, error: Exception) -> None:
        """Ends the generation, since the other ranks' engines are now out of step with this one."""
        global _fruitless
        if self._segment.ending():
            return
        # Gloo and MPI raise plain RuntimeErrors for their connections.
        is_of_host = "cpu" in self._engines and self._gpu is None
        is_network = isinstance(error, ConnectionError | TimeoutError | PeerLost) or (
            is_of_host and isinstance(error, RuntimeError) and "allocate" not in str(error)
        )
        _fruitless = 0 if self._has_got_on() else _fruitless + 1
        if is_network and _fruitless < _MOST_FRUITLESS:
            print(f"shoal: the engine failed: {error}", file=sys.stderr)
            self._segment.abort(_core.AbortCause.NETWORK_FAILED, self._rank)
        else:
            self.failure = error
            self._segment.abort(_core.AbortCause.RANK_DIED, self._rank)

    def _has_got_on(self) -> bool:
        return self._has_run_on_host or bool(self.ledger and self.ledger.finished)

    def _look_at_gpu(self) -> None:
        ledger, place = self.ledger, self._local_rank
        assert ledger
        assert self._gpu
        watch = LatenessWatch(
            self._settings,
            lambda number, what: self._segment.notice_mutex_wait(place, number, what, self._rank),
        )
        try:
            gpus.make_current(self._gpu)
            while not self._aborted.wait(_LOOK_PERIOD):
                if engine := self._engines.get("cuda"):
                    engine.check()
                ledger.poll()
                self._seconds_awaited = watch.observe(ledger.oldest_unfinished(), time.monotonic())
        except Exception as error:
            self._give_up(error)
            self._seconds_awaited = _DRAIN_LIMIT

    def _watch(self) -> None:
        self._segment.wait_for_abort()
        ending = self._segment.ending()
        if self._gpu:
            with contextlib.suppress(RuntimeError):  # Once a kernel has failed, any call may.
                gpus.make_current(self._gpu)
        if ending and ending[0] == _core.AbortCause.RANK_LEFT:
            self._leaving.wait(_DRAIN_LIMIT)
            self._drain_gpu()
        # A rank may be stuck behind a GPU operation in a call such as `item()`, outside Shoal.
        self._aborted.set()
        self._fail(list(self._jobs.values()))
        for engine in list(self._engines.values()):
            engine.abort()

    def _drain_gpu(self) -> None:
        """The host may be far ahead. An abort would spoil these plans, for the others too."""
        while self.ledger and self._seconds_awaited < _DRAIN_LIMIT:
            with contextlib.suppress(RuntimeError):  # The GPU has failed, as the lookout will see.
                if not self.ledger.oldest_unfinished():
                    return
            time.sleep(_LOOK_PERIOD / 50)
        if self.ledger:
            print("shoal: NCCL is aborted, which spoils unfinished results", file=sys.stderr)

    def _fail(self, jobs: list[_Job]) -> None:
        for job in jobs:
            lost = PeerLost(f"a collective cannot finish: {self._segment.abort_reason()}")
            with contextlib.suppress(futures.InvalidStateError):
                job.result.set_exception(self.failure or lost)


def _describe(job: _Job) -> str:
    kind = job.operation.kind.name.lower()
    return f'{kind} "{job.name}"' if job.name else f"an unnamed {kind}"
