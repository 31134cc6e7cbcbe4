"""When a worker pushes and pulls, and whom it waits for."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from shoal._collectives import handles
from shoal._collectives.team import Team
from shoal._tables.servers import Array
from shoal.torch.ps._feeds import Feed
from shoal.torch.ps._replica import Replica
from shoal.torch.ps._rows import Rows, push_mean

# Quick steps are gathered for up to this many seconds, since a push has a cost of its own.
_GATHER = 0.05


class Mode(ABC):
    """One exchange with the servers is under way at a time."""

    # Whether workers may be many steps apart.
    may_lag = False

    def __init__(self, feeds: Sequence[Feed], team: Callable[[], Team]) -> None:
        self.feeds = feeds
        self._team = team
        # For each step that is not pushed yet, each feed's rows.
        self._queue: deque[list[Rows]] = deque()
        # For each feed, where the exchange that is under way puts its table's values.
        self._coming: Sequence[Array | None] = ()
        self._handle: int | None = None

    @abstractmethod
    def step(self) -> None: ...

    def flush(self) -> None:
        self._finish()
        while self._queue:
            self._push(len(self._queue))
            self._finish()

    def pull(self) -> None:
        self._start([None] * len(self.feeds))
        self._finish()

    def forget(self) -> None:
        if self._handle is not None:
            handles.abandon(self._handle)
        self._queue.clear()
        self._coming, self._handle = (), None
        for feed in self.feeds:
            feed.forget()

    def _enqueue(self) -> None:
        workers = len(self._team().ranks)
        self._queue.append([feed.take(workers) for feed in self.feeds])

    def _push(self, steps: int) -> None:
        merged = [self._queue.popleft() for _ in range(min(steps, len(self._queue)))]
        columns = zip(self.feeds, zip(*merged, strict=True), strict=True)
        self._start([feed.merge(parts) for feed, parts in columns])

    def _start(self, pushes: Sequence[Rows | None]) -> None:
        started = [feed.start(rows) for feed, rows in zip(self.feeds, pushes, strict=True)]
        self._coming = [rows for _, rows in started]
        self._handle = handles.group(handle for handle, _ in started)

    def _wait(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            handles.wait(handle)

    def _finish(self) -> None:
        """Waits, and then changes the model, which must not be in the middle of a pass."""
        coming, self._coming = self._coming, ()
        self._wait()
        for index, rows in enumerate(coming):
            if rows is not None:
                self.feeds[index].receive(rows, [step[index] for step in self._queue])


class Sync(Mode):
    def step(self) -> None:
        team = self._team()
        push_mean(team, [feed.take_together(team) for feed in self.feeds])
        self.pull()


class Async(Mode):
    may_lag = True
    max_merge = send_queue_size = 1
    _pushed_at = 0.0

    def step(self) -> None:
        self._enqueue()
        self._finish_if_ready()
        is_due = len(self._queue) >= self.max_merge or time.monotonic() >= self._pushed_at + _GATHER
        if (is_due and self._handle is None) or len(self._queue) >= self.send_queue_size:
            self._finish()
            self._push(self.max_merge)
            self._pushed_at = time.monotonic()
            self._finish_if_ready()

    def _finish_if_ready(self) -> None:
        if self._handle is not None and handles.poll(self._handle):
            self._finish()


class HalfAsync(Mode):
    max_merge = 1

    def step(self) -> None:
        self._enqueue()
        if len(self._queue) >= self.max_merge:
            self.flush()
            self._team().barrier()
            self.pull()


class Geo(Mode):
    may_lag = True
    k_steps = 1
    _steps = 0

    def step(self) -> None:
        self._finish()
        for feed in self.feeds:
            if isinstance(feed, Replica):
                feed.wait_for_exchange = self._wait
                feed.step()
        self._steps += 1
        if self._steps >= self.k_steps:
            self._exchange()

    def flush(self) -> None:
        self._finish()
        self._exchange()
        self._finish()

    def forget(self) -> None:
        super().forget()
        self._steps = 0

    def _exchange(self) -> None:
        self._steps = 0
        self._enqueue()
        self._push(1)
