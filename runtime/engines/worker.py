"""Engines in the workers: the queue matches and orders, and each worker runs the operation."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

import torch
from torch import Tensor

from shoal.runtime import _core
from shoal.runtime.base.errors import HorovodInternalError, PeerLost
from shoal.runtime.engines.engine import AVERAGE, COMMON_DTYPES, Engine
from shoal.runtime.engines.fusion import Operation, run_fused

# A rank that leaves has often finished an operation that is still completing here. This many
# seconds pass before such operations are failed.
_DRAIN_LIMIT = 5.0


class _Job:
    """The core calls this for the result, once the request has been ordered."""

    def __init__(self, operation: Operation, finish: Callable[[Tensor], object]) -> None:
        self.operation = operation
        self.result: futures.Future[tuple[Tensor, torch.cuda.Event | None]] = futures.Future()
        self.input_ready = _mark(operation.tensor.device)
        self._finish = finish

    def ready(self) -> bool:
        return self.result.done()

    def __call__(self, _: None) -> object:
        tensor, result_ready = self.result.result()
        _follow(result_ready, tensor)
        return self._finish(tensor)


class WorkerEngines:
    """One thread runs the plans, on a side stream for CUDA. A watchdog ends aborted waits."""

    def __init__(
        self, queue: _core.Queue, rank: int, open_engine: Callable[[torch.device], Engine]
    ) -> None:
        self._queue = queue
        self._rank = rank
        self._open_engine = open_engine
        self._engines: dict[str, Engine] = {}
        self._stream: torch.cuda.Stream | None = None
        self._tickets = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._runner = threading.Thread(target=self._serve, daemon=True)
        self._watchdog = threading.Thread(target=self._watch, daemon=True)
        self._leaving = threading.Event()
        self._runner.start()
        self._watchdog.start()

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
        tensor = operation.tensor
        if tensor.is_cuda:
            self._stream = self._stream or torch.cuda.Stream(tensor.device)
            if tensor.device != self._stream.device:
                raise ValueError(
                    f"this rank's collectives use {self._stream.device}, not {tensor.device}"
                )
        ticket = next(self._tickets)
        self._jobs[ticket] = job = _Job(operation, finish)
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
        zeros = torch.zeros(size, dtype=torch.uint8, device=device.removeprefix("("))
        if zeros.is_cuda:
            self._stream = self._stream or torch.cuda.Stream(zeros.device)
        operation = Operation(_core.Kind.ALLREDUCE, zeros.view(getattr(torch, dtype_name)), op)
        ticket = next(self._tickets)
        self._jobs[ticket] = job = _Job(operation, lambda _: None)
        try:
            return self._queue.fill(contribution, ticket, job)
        except ValueError:
            del self._jobs[ticket]
            raise

    def close(self) -> None:
        """Call this after the queue's `leave`."""
        self._runner.join(_DRAIN_LIMIT)
        if self._stream:
            # The other ranks need this one's queued operations. The watchdog bounds the wait.
            self._stream.synchronize()
        self._leaving.set()
        self._watchdog.join()
        if not self._runner.is_alive():
            for engine in self._engines.values():
                engine.close()

    def _serve(self) -> None:
        while entry := self._queue.next_delegated():
            tickets, to_run = entry
            jobs = [self._jobs[ticket] for ticket in tickets]
            try:
                for kind in ("cpu", "cuda") if to_run else ():
                    self._run([job for job in jobs if job.operation.tensor.device.type == kind])
            except Exception as error:
                # The other ranks' engines are now out of step with this one.
                self._queue.segment.abort(_core.AbortCause.NETWORK_FAILED, self._rank)
                _fail(jobs, f"the engine failed: {error}")
            for ticket in tickets:
                del self._jobs[ticket]
            del jobs

    def _run(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        device = jobs[0].operation.tensor.device
        on_gpu = device.type == "cuda"
        with (
            torch.no_grad(),
            torch.cuda.stream(self._stream) if on_gpu else contextlib.nullcontext(),
        ):
            if device.type not in self._engines:
                self._engines[device.type] = self._open_engine(device)
                if self._queue.segment.is_broken():  # The watchdog has missed this engine.
                    raise PeerLost(self._queue.segment.abort_reason())
            for job in jobs:
                _follow(job.input_ready, job.operation.tensor)
            operations = [job.operation for job in jobs]
            for index, result in run_fused(self._engines[device.type], operations):
                with contextlib.suppress(futures.InvalidStateError):  # The watchdog was first.
                    jobs[index].result.set_result((result, _mark(device)))

    def _watch(self) -> None:
        segment = self._queue.segment
        segment.wait_for_abort()
        ending = segment.ending()
        if ending and ending[0] == _core.AbortCause.RANK_LEFT:
            self._leaving.wait(_DRAIN_LIMIT)
        # A rank may be stuck behind a GPU operation in a call such as `item()`, outside Shoal.
        for engine in list(self._engines.values()):
            engine.abort()
        _fail(list(self._jobs.values()), segment.abort_reason())


def _fail(jobs: list[_Job], reason: str) -> None:
    for job in jobs:
        with contextlib.suppress(futures.InvalidStateError):
            job.result.set_exception(PeerLost(f"a collective cannot finish: {reason}"))


def _mark(device: torch.device) -> torch.cuda.Event | None:
    """Marks the work so far on the device's current stream."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _follow(mark: torch.cuda.Event | None, tensor: Tensor) -> None:
    """Lets the current stream use a tensor that another stream makes before `mark`."""
    if mark is not None:
        stream = torch.cuda.current_stream(tensor.device)
        stream.wait_event(mark)
        tensor.record_stream(stream)
