"""Proves which of a GPU engine's results are right.

The script gets a result before the GPU has made it. If NCCL is aborted meanwhile, its kernel ends
as if all were well, and leaves garbage. It also tells its neighbours that their data has come
(`postPeer` in NCCL's prims_simple.h), so theirs may end with garbage too, and with no error.

A rank aborts NCCL only after its node's generation has ended. So a plan is right if every node
has seen it finish before that. On one node, one rank's look is enough. On several, they must agree.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shoal.runtime.base.errors import PeerLost

if TYPE_CHECKING:
    from shoal.runtime.devices.streams import Mark

_PAUSE = 0.0005


@dataclass
class Entry:
    """A plan, which has the same number on all ranks."""

    number: int
    what: str
    # Where its inputs are ready, and its results. It lacks the second until it has been queued.
    start: "Mark"
    end: "Mark | None" = None
    opened_at: float = field(default_factory=time.monotonic)

    def has_ended(self) -> bool:
        return self.end is not None and self.end.query()


class Ledger:
    """For one generation. `why_ended` says why that has ended, and is empty until then."""

    def __init__(self, why_ended: Callable[[], str], is_on_one_node: bool) -> None:
        self._why_ended, self.is_on_one_node = why_ended, is_on_one_node
        self._lock = threading.Lock()
        self._pending: deque[Entry] = deque()
        # The last plan that writes into each of the script's storages.
        self._writers: dict[int, int] = {}
        # The last plan that was opened, that the script has a result of, that this rank has seen
        # finish in time, and that all ranks have.
        self._opened = self.used = self.finished = self._agreed = 0

    def open(self, what: str, start: "Mark", storages: Iterable[int]) -> Entry:
        with self._lock:
            self._opened += 1
            self._writers.update(dict.fromkeys(storages, self._opened))
            self._pending.append(entry := Entry(self._opened, what, start))
        return entry

    def note_use(self, number: int) -> None:
        with self._lock:
            self.used = max(self.used, number)

    def note_agreement(self, number: int) -> None:
        """Every rank's `wait` has returned this or more."""
        self._agreed = max(self._agreed, number)

    def wait(self, number: int = 0) -> int:
        """For that plan and all used ones. Returns the last finished one, or raises PeerLost."""
        number = max(number, self.used)
        while (finished := self.poll()) < number:
            if reason := self._why_ended():
                raise PeerLost(f"a collective has not finished on the GPU: {reason}")
            with self._lock:
                end = next((each.end for each in self._pending if each.number == number), None)
            end.synchronize() if end else time.sleep(_PAUSE)
        return finished

    def poll(self) -> int:
        """Returns the last plan that this rank has seen finish in time."""
        with self._lock:
            oldest = self._oldest_unfinished()
            ended = oldest.number - 1 if oldest else self._opened
            # In this order: the generation was whole when they had finished.
            if ended > self.finished and not self._why_ended():
                for _ in range(ended - self.finished):
                    self._pending.popleft()
                self.finished = ended
            return self.finished

    def oldest_unfinished(self) -> Entry | None:
        with self._lock:
            return self._oldest_unfinished()

    def proves(self, used: int, storages: Iterable[int]) -> bool:
        """Whether no garbage can have reached what lay in these storages when that was `used`."""
        proved = self.poll() if self.is_on_one_node else self._agreed
        return used <= proved and all(self._writers.get(each, 0) <= proved for each in storages)

    def _oldest_unfinished(self) -> Entry | None:
        return next((each for each in self._pending if not each.has_ended()), None)
