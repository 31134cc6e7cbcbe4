"""Keeps the state directory up to date in the background, and tries failed writes again."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.runtime.base.settings import Settings
from shoal.runtime.base.threads import start_thread
from shoal.runtime.protocol.commits import NO_COMMIT, Commit, Load, Name, Saved
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.directory import Directory
from shoal.runtime.storage.files import Overtaken, Progress, is_hopeless, reason_for
from shoal.runtime.storage.shard_store import ShardStore

# Seconds between snapshots, so that a script which commits every step does not flood the storage.
_SNAPSHOT_GAP = 5.0
# Seconds before another try. They double from the first, up to a limit that is lower in a hurry.
_FIRST_PAUSE, _HURRIED_PAUSE, _LONGEST_PAUSE = 0.1, 2.0, 30.0
# Seconds between words about a flush, and about other waits.
_REPORT_INTERVAL, _STUCK = 3.0, 60.0
# A flush gives up after so many errors that waiting will not mend.
_HOPELESS_TRIES = 2
# On estimates of how long a snapshot takes.
_MARGIN = 1.2


@dataclass
class _Chore:
    """The writing of the state, or that of the tables. Each has a thread."""

    subject: str
    # What it has taken on, and not yet written or given up.
    commit: Commit | None = None
    # What it last wrote.
    written: Name = NO_COMMIT
    progress: Progress = field(default_factory=Progress)
    problem: str = ""
    told: str = ""
    pause: float = _FIRST_PAUSE
    hopeless_tries: int = 0


class Saver:
    """Only the node in charge writes, but for shards. Any thread may call any method."""

    def __init__(
        self,
        settings: Settings,
        warn: Callable[[str], None],
        checkpoints: InMemoryCheckpoints,
        shard_store: ShardStore,
    ) -> None:
        self._settings, self._warn = settings, warn
        self._checkpoints, self._shard_store = checkpoints, shard_store
        self._changed = threading.Condition()
        self._state, self._tables = _Chore("the state"), _Chore("the tables")
        self._is_in_charge = self.is_hurried = self._is_aloud = False
        self._urgings = 0
        self._last_start = -_SNAPSHOT_GAP
        self._pruning_problem = ""
        self.saved: Saved | None = None
        self.directory = directory = Directory(settings, warn)
        start_thread(self._save_states)
        start_thread(directory.renew_claim, checkpoints)

    @property
    def problem(self) -> str:
        return self._tables.problem or ("" if self._is_idle() else self._state.problem)

    @property
    def may_save(self) -> bool:
        return self._is_idle() and not self._time_to_wait()

    def load(self, wish: Load) -> str:
        """Returns what to tell the user, if this turns out to be where training begins."""
        with self._shard_store.settling:
            self._tables.commit, self._tables.problem, self.saved = None, "", None
            self.wake()
            self.saved, news = self.directory.load(self._checkpoints, self._shard_store, wish)
        return news

    def settle_tables(self, rolls_back: bool) -> None:
        """It waits for a write that is under way, which reads the rows that would change."""
        commit = self._checkpoints.newest[0] if self._checkpoints.newest else None
        with contextlib.ExitStack() as held:
            while not self._shard_store.settling.acquire(timeout=_STUCK):
                self._warn(f"a commit of the tables is waiting for {self._doings()}")
            held.callback(self._shard_store.settling.release)
            self._shard_store.settle(commit, rolls_back)
            if commit and commit.snapshot_id and commit.shards and not rolls_back:
                self._tables.commit = commit
                start_thread(self._save_tables, commit, held.pop_all())
            elif commit != self._tables.commit:
                self._tables.commit = None  # Training does not wait for storage that has failed.
        self.wake()

    def take_charge(self, saves: bool) -> None:
        self._is_in_charge = saves
        self._note_change_of_role()

    def hurry(self) -> None:
        self.is_hurried = True
        self._urgings += 1
        self._note_change_of_role()

    def hurry_aloud(self) -> None:
        """With no launcher to have the last word, each snapshot is named as it is saved."""
        was_aloud, self._is_aloud = self._is_aloud, True
        if self.saved and self._is_in_charge and not was_aloud:
            self._warn(str(self.saved))
        self.hurry()

    def flush(self, timeout: float) -> bool:
        deadline, chores = time.monotonic() + timeout, (self._state, self._tables)

        def is_over() -> bool:
            return self._is_idle() or any(c.hopeless_tries >= _HOPELESS_TRIES for c in chores)

        with self._changed:
            for chore in chores:
                chore.hopeless_tries, chore.pause = 0, _FIRST_PAUSE
            self.hurry()
            self._make_way(timeout)
            while not self._changed.wait_for(
                is_over, min(_REPORT_INTERVAL, deadline - time.monotonic())
            ):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                self._warn(f"waiting up to {left:.0f} s more for {self._doings()}")
                self._make_way(left)
            is_saved = not (self.problem or self._has_unwritten())
            if self.problem:
                where = self.directory.name
                self._warn(f"the last commit could not be saved to {where}: {self.problem}")
            elif not is_saved and self._is_idle():
                self._warn("the last commit was cut short before its tables could be saved")
            elif not is_saved:
                self._warn(
                    "there was no time to save the last commit; raise --grace-period. "
                    f"It was waiting for {self._doings()}"
                )
        return is_saved

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _make_way(self, left: float) -> None:
        """Calls off an older snapshot if there is time for the newest, but not for both."""
        commit, progress = self._state.commit, self._state.progress
        newest = self._checkpoints.newest
        if commit and newest and commit.name != newest[0].name and progress.done:
            spent = time.monotonic() - self._last_start
            whole = spent * progress.total / progress.done
            if not commit.part_count and self._is_due():
                progress.is_overtaken |= _MARGIN * whole < left < _MARGIN * (2 * whole - spent)

    def _has_unwritten(self) -> bool:
        """Unlike being busy, this leaves out pruning."""
        newest = self._checkpoints.newest
        has_tables = newest and newest[0].snapshot_id and newest[0].shards
        owed = [(self._state, self._state.commit), (self._tables, self._tables.commit)]
        owed += [(self._tables, newest[0])] if newest and has_tables else []
        return self._is_due() or any(each and each.name != chore.written for chore, each in owed)

    def _note_change_of_role(self) -> None:
        if self._is_in_charge:
            self.directory.state("ending" if self.is_hurried else "running")
        else:
            self.directory.state(None)
        self.wake()

    def _doings(self) -> str:
        chores = [each for each in (self._state, self._tables) if each.commit] or [self._state]
        amounts = (
            f"{each.progress} of {each.subject}"
            + (f", after a failure: {each.problem}" if each.problem else "")
            for each in chores
        )
        return f"a snapshot to be written to {self.directory.name} ({'; '.join(amounts)})"

    def _is_idle(self) -> bool:
        return not (self._is_due() or self._state.commit or self._tables.commit)

    def _is_due(self) -> bool:
        newest = self._checkpoints.newest
        return bool(newest and self._is_wanted(newest[0]))

    def _is_wanted(self, commit: Commit) -> bool:
        # A commit of generation 0 came from storage.
        is_ours = (
            commit.snapshot_id if commit.part_count else self._is_in_charge and commit.generation
        )
        return bool(is_ours) and commit.name != self._state.written

    def _time_to_wait(self) -> float:
        return max(0, self._last_start + _SNAPSHOT_GAP - time.monotonic())

    def _is_urgent(self) -> bool:
        newest = self._checkpoints.newest
        is_awaited = bool(newest and newest[0].snapshot_id and self._is_due())
        return self.is_hurried or is_awaited

    def _save_states(self) -> None:
        while True:
            with contextlib.ExitStack() as held:
                with self._changed:
                    self._changed.wait_for(self._is_urgent, self._time_to_wait())
                    self._changed.wait_for(self._is_due)
                    pinned = held.enter_context(self._checkpoints.pin())
                    if not pinned or not self._is_wanted(pinned[0]):
                        continue
                    self._state.commit = pinned[0]
                self._last_start = time.monotonic()
                self._save_state(*pinned)
            self._state.commit = None
            self.wake()

    def _save_state(self, commit: Commit, descriptor: int) -> None:
        while not self._attempt(
            self._state,
            lambda progress: self.directory.snapshots.write(commit, descriptor, progress),
        ):
            self._pause(self._state)
            # The other nodes' parts of a sharded commit are of no use without this node's.
            newest = self._checkpoints.newest
            if not commit.part_count or not newest or not newest[0].generation:
                return
            if newest[0].name != commit.name and self._is_due():
                return
        self._state.written = commit.name
        self._prune(commit)

    def _save_tables(self, commit: Commit, held: contextlib.ExitStack) -> None:
        """`held` has the shard store's lock, which is let go between tries."""
        while True:
            with held:
                if self._tables.commit != commit:
                    return
                if self._attempt(
                    self._tables,
                    lambda progress: self.directory.snapshots.write_tables(
                        commit, self._shard_store, progress
                    ),
                ):
                    self._tables.written = commit.name
                    break
            self._pause(self._tables)
            held.enter_context(self._shard_store.settling)
        self._prune(commit)
        with self._changed:
            if self._tables.commit == commit:
                self._tables.commit = None
            self._changed.notify_all()

    def _attempt(self, chore: _Chore, write: Callable[[Progress], Saved | None]) -> bool:
        where = self.directory.name
        subject = f"{chore.subject} to be written to {where}"
        try:
            with self.directory.watchdog.watching(subject, _STUCK, True) as chore.progress:
                saved = write(chore.progress)
        except Overtaken:
            return False
        except Exception as error:  # Storage libraries raise whatever they like.
            chore.problem = reason_for(error)
            chore.hopeless_tries = chore.hopeless_tries + 1 if is_hopeless(error) else 0
            # A message may name the file or the request, and so differ at each try.
            is_time = not chore.told or chore.hopeless_tries == 1 or chore.pause == _LONGEST_PAUSE
            if is_time and chore.told != chore.problem:
                chore.told = chore.problem
                self._warn(f"cannot write a snapshot to {where}: {chore.told}; earlier ones stand")
            self.wake()
            return False
        if chore.told:
            self._warn(f"snapshots are being written to {where} again")
        chore.problem, chore.told, chore.pause, chore.hopeless_tries = "", "", _FIRST_PAUSE, 0
        self.saved = saved or self.saved
        if saved and self._is_aloud:
            self._warn(str(saved))
        return True

    def _pause(self, chore: _Chore) -> None:
        with self._changed:
            urgings, limit = self._urgings, _HURRIED_PAUSE if self.is_hurried else _LONGEST_PAUSE
            pause, chore.pause = min(limit, chore.pause), min(limit, 2 * chore.pause)
            self._changed.wait_for(lambda: self._urgings != urgings, pause)

    def _prune(self, commit: Commit) -> None:
        problem = ""
        subject = f"old snapshots to be removed from {self.directory.name}"
        try:
            with self.directory.watchdog.watching(subject, _STUCK):
                self.directory.snapshots.prune(commit, self._settings.keep_snapshots)
        except Exception as error:
            problem = reason_for(error)
            if not self._pruning_problem:
                self._warn(f"cannot remove old snapshots from {self.directory.name}: {problem}")
        self._pruning_problem = problem
