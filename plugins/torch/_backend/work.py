"""torch.distributed's handle on requests in flight."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._collectives import handles, session
from shoal.runtime.base.errors import HorovodInternalError, MismatchError
from shoal.runtime.devices import streams
from shoal.torch._backend import lifetimes

_PAUSE = 0.0002


class TimedOut(RuntimeError, TimeoutError):
    """Gloo raises the first of these. The request is still in flight."""


def deadline_after(limit: timedelta | None) -> float | None:
    return time.monotonic() + limit.total_seconds() if limit else None


class Finisher:
    """A thread that waits for requests that are behind a future, or have been dropped."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[PendingWork | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, pending: "PendingWork") -> None:
        # A future's callback runs on that thread, and may wait for a further future. And after a
        # wait, torch reads the future's value at once.
        is_urgent = threading.current_thread() is self._thread or pending.handle is None
        if pending.future is not None and is_urgent:
            pending.settle()
            pending.tell_future()
            return
        self._waiting.put(pending)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=[self._waiting], daemon=True)
            self._thread.start()

    def __del__(self) -> None:
        self._waiting.put(None)

    @staticmethod
    def _serve(waiting: "queue.SimpleQueue[PendingWork | None]") -> None:
        while pending := waiting.get():
            pending.settle()
            pending.tell_future()
            if pending.future is None and _is_news(pending.error):
                print(
                    f"shoal: a call that nobody waits for failed: {pending.error}", file=sys.stderr
                )
            del pending


def _is_news(error: Exception | None) -> bool:
    """A lost peer fails the next call too, and a ValueError means that the generation is over."""
    is_known = error is None or isinstance(error, HorovodInternalError | ValueError)
    return isinstance(error, MismatchError) or not is_known


class PendingWork:
    """`finish` gets the requests' results, and puts them into `outputs`.

    `limit` counts from when somebody begins to wait. `timed_out` is set when it passes.
    """

    def __init__(
        self,
        started: Sequence[int],
        outputs: list[Tensor],
        finish: Callable[..., object] | None,
        limit: timedelta | None,
        timed_out: threading.Event,
    ) -> None:
        self.after_settling: Callable[[], object] | None = None
        self.limit, self._timed_out = limit, timed_out
        self.outputs = outputs
        self.error: Exception | None = None
        self.future: torch.futures.Future[list[Tensor]] | None = None
        self.handle = handles.group(started, list) if started else None
        self._finish = finish
        self._lock = threading.Lock()
        self._gpu = outputs[0].device if outputs and outputs[0].is_cuda else None
        # The outputs may be used from here on: first by this, and once it has settled, by others.
        self._free_at = streams.mark(self._gpu) if self._gpu else None

    def is_ready(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            return self.handle is None or handles.poll(self.handle)
        except ValueError:  # Its generation has ended.
            return True
        finally:
            self._lock.release()

    def settle(self) -> None:
        with self._lock:
            if self.handle is None:
                return
            try:
                deadline = deadline_after(self.limit)
                if deadline and not handles.finishes_by(self.handle, deadline):
                    self._timed_out.set()
                    raise TimedOut(
                        f"the timeout of {self.limit} passed before all ranks had called"
                    )
                # Outputs may be inference tensors, or require gradients.
                with torch.inference_mode():
                    (self._take_results_aside if self._gpu else self._take_results)(self.handle)
            except Exception as error:
                self.error = error
            self.handle = self._finish = None
            if self.after_settling:
                self.after_settling()

    def hand_to_stream(self) -> None:
        """Lets the current stream use the outputs."""
        if self._gpu and self._free_at:
            streams.follow(self._free_at, self._gpu)

    def tell_future(self) -> None:
        if self.future is None:
            return
        if self.error is not None:
            self.future.set_exception(self.error)  # type: ignore[arg-type]
        elif self._gpu:
            # A future makes its users' streams wait for the one that is current here.
            with streams.aside(self._gpu, "results"):
                self.hand_to_stream()
                self.future.set_result(self.outputs)
        else:
            self.future.set_result(self.outputs)

    def _take_results(self, handle: int) -> None:
        results = handles.wait(handle)
        if self._finish:
            self._finish(*results)

    def _take_results_aside(self, handle: int) -> None:
        """On the default stream, which any thread starts with, backward would wait for them."""
        assert self._gpu
        assert self._free_at
        with streams.aside(self._gpu, "results"):
            dense = (each for each in self.outputs if each.is_cuda and not each.is_sparse)
            streams.follow(self._free_at, self._gpu, dense)
            self._take_results(handle)
            self._free_at = streams.mark(self._gpu)


class Work(dist.Work):
    def __init__(self, pending: PendingWork, finisher: Finisher, source: int = -1) -> None:
        super().__init__()
        self._pending = pending
        self._finisher = finisher
        self._source = source
        self._future: torch.futures.Future[list[Tensor]] | None = None
        for earlier in lifetimes.released():
            earlier._abandon()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a timeout the request is still in flight."""
        if timeout:
            wait_until(self.is_completed, timeout)
        self._pending.settle()
        if self._pending.error:
            raise self._pending.error
        self._pending.hand_to_stream()
        return True

    def when_settled(self, callback: Callable[[], object]) -> None:
        """Call it before anybody else has this work."""
        if self._pending.handle is None:
            callback()
        else:
            self._pending.after_settling = callback

    def is_completed(self) -> bool:
        if is_ready := self._pending.is_ready():
            self._pending.settle()
            self._pending.hand_to_stream()
        return is_ready

    def is_success(self) -> bool:
        return self.is_completed() and not self._pending.error

    def exception(self) -> Any:
        return self._pending.error

    def result(self) -> list[Tensor]:
        return self._pending.outputs

    def get_future(self) -> Any:
        if self._future is None:
            devices: Any = list({each.device for each in self.result() if each.is_cuda})
            self._pending.future = torch.futures.Future(devices=devices)
            # `set_exception` only stores the error as a value, which C++ would take for a result.
            self._future = self._pending.future.then(lambda done: done.value())
            self._finisher.add(self._pending)
        return self._future

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    def __del__(self) -> None:
        if not lifetimes.adopt(self):
            self._abandon()

    def _abandon(self) -> None:
        if self._future is None and self._pending.handle is not None and session.has_joined():
            self._pending.limit = None  # Nobody is kept waiting.
            self._finisher.add(self._pending)


class ReceiptFromAnyone(dist.Work):
    """Picks its sender when it is asked about, since a receive names its source."""

    def __init__(self, begin: Callable[[], Work | None], limit: timedelta | None) -> None:
        super().__init__()
        self._begin, self._limit = begin, limit
        self._work = begin()

    def wait(self, timeout: timedelta | None = None) -> bool:
        settings = session.settings()
        limits = filter(None, (self._limit, timedelta(seconds=settings.stall_limit)))
        limit = timeout or min(limits, default=None)
        # No request exists yet for the daemon's stall check to see.
        wait_until(self.is_completed, limit, settings.stall_warning, "a message from any rank")
        assert self._work
        return self._work.wait()

    def is_completed(self) -> bool:
        self._work = self._work or self._begin()
        return bool(self._work and self._work.is_completed())

    def _source_rank(self) -> int:
        return self._work.source_rank() if self._work else -1

    source_rank = _source_rank


def wait_until(
    is_over: Callable[[], bool],
    timeout: timedelta | None,
    warning_period: float = 0,
    what: str = "",
) -> None:
    started, warn_after = time.monotonic(), warning_period
    while not is_over():
        waited = time.monotonic() - started
        if timeout and waited >= timeout.total_seconds():
            raise TimedOut(f"the operation has not finished after {waited:.3g} s")
        if warning_period and waited >= warn_after:
            warn_after += warning_period
            print(f"shoal: waited {waited:.0f} s for {what}", file=sys.stderr)
        time.sleep(min(_PAUSE + waited / 100, 0.01))
