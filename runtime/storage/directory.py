"""A job's state directory, as one node uses it: only while the job has the claim to it."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from shoal.runtime.base.location import without_secrets
from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.commits import Commit, Load, Saved
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.claim import RENEWAL_INTERVAL, Claim, Phase
from shoal.runtime.storage.files import Progress, reason_for
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.snapshots import Snapshots
from shoal.runtime.storage.watchdog import Watchdog

T = TypeVar("T")

# Seconds between words about a wait that holds training up.
_REPORT_INTERVAL = 10.0


class Directory:
    """Making one does not touch the storage, since a daemon gets its credentials only later."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self.name = without_secrets(settings.state_dir)
        self.watchdog = Watchdog(warn)
        # Whether the job has had the claim, for all that this node knows.
        self.was_claimed = False
        # That of the first commit since this node took the claim. None until there is one.
        self._first_generation: int | None = 0
        self._changed = threading.Condition()
        # What this node is to put in the claim, if anything, and what it has last put there.
        self._phase: Phase | None = None
        self._stated: Phase | None = None

    @functools.cached_property
    def snapshots(self) -> Snapshots:
        return Snapshots(self._settings.state_dir, self._guard)

    @functools.cached_property
    def _claim(self) -> Claim:
        return Claim(self.snapshots.storage, self._settings.job_id, self._warn)

    def check(self) -> None:
        """Raises OSError unless it can be written to."""
        with self._using(self.name):
            self.snapshots.storage.check()

    def wait_until_free(self) -> None:
        """Raises OSError if another job is at work there."""
        with self._using(self.name):
            self._claim.wait_for_turn(self._settings.elastic_timeout, leads=True)

    def load(
        self, checkpoints: InMemoryCheckpoints, shard_store: ShardStore, wish: Load
    ) -> tuple[Saved | None, str]:
        """The snapshot, and what to tell the user if this turns out to be where training begins."""
        notes: list[str] = []
        with self._using(f"{self.name} to be read") as progress:
            self._through_outages(lambda: self._get_turn(leads=wish.node == 0))
            saved = self._through_outages(
                lambda: self.snapshots.load(checkpoints, shard_store, notes.append, wish, progress)
            )
        news = notes.pop() if saved else f"starting afresh: {self.name} has nothing to resume from"
        for note in dict.fromkeys(notes):
            self._warn(note)
        return saved, news

    def state(self, phase: Phase | None) -> None:
        """Has the claim say so from now on. None leaves it to another node. It does not block."""
        with self._changed:
            self._phase = phase
            self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            if self._phase and self.was_claimed:
                self.state("ended")
                self._changed.wait_for(lambda: self._stated == "ended", RENEWAL_INTERVAL)

    def renew_claim(self, checkpoints: InMemoryCheckpoints) -> NoReturn:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._phase != self._stated, RENEWAL_INTERVAL)
                phase = self._phase
            if phase and self.was_claimed and not phase == self._stated == "ended":
                generation = newest[0].generation if (newest := checkpoints.newest) else 0
                if self._first_generation is None and generation:
                    self._first_generation = generation
                # Whatever stops this stops the next snapshot too, which is reported.
                with contextlib.suppress(Exception):
                    self._claim.renew(phase, generation, self._first_generation or 0)
            with self._changed:
                self._stated = phase
                self._changed.notify_all()

    def _get_turn(self, leads: bool) -> None:
        if self.was_claimed:  # A job that was replaced must not go on from the other's snapshots.
            self._claim.verify(0)
        if leads:
            self._take_claim()
        else:  # Or it would miss the last snapshot of a job that is ending.
            self._claim.wait_for_turn(self._settings.elastic_timeout, leads=False)
        self.was_claimed = True

    def _guard(self, commit: Commit) -> None:
        # A script may commit without ever having asked for a snapshot.
        if not self.was_claimed and not self._claim.is_ours():
            self._take_claim()
        self.was_claimed = True
        self._claim.verify(commit.generation)

    def _take_claim(self) -> None:
        self.was_claimed = False
        self._claim.take(self._settings.elastic_timeout)
        self._first_generation = None

    def _through_outages(self, work: Callable[[], T]) -> T:
        deadline = time.monotonic() + self._settings.elastic_timeout
        while True:
            try:
                return work()
            except (ConnectionError, TimeoutError) as error:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                problem = reason_for(error)
                self._warn(f"cannot reach {self.name}: {problem}; trying for {left:.0f} s more")
                time.sleep(min(left, _REPORT_INTERVAL / 2))

    @contextlib.contextmanager
    def _using(self, subject: str) -> Iterator[Progress]:
        try:
            with self.watchdog.watching(subject, _REPORT_INTERVAL) as progress:
                yield progress
        except Exception as error:  # Storage libraries raise whatever they like.
            raise OSError(f"cannot use --state-dir {self.name}: {reason_for(error)}") from None
