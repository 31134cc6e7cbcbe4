"""Answers workers' questions about commits, and keeps the state directory up to date."""

import contextlib
import threading
import time
from collections.abc import Callable

from shoal.runtime.commits.messages import (
    NO_COMMIT,
    Commit,
    Denied,
    Held,
    Load,
    Name,
    Newest,
    Reserve,
    Revert,
    Written,
)
from shoal.runtime.commits.vault import Vault
from shoal.runtime.control.settings import Settings
from shoal.runtime.tables.messages import SettleTables
from shoal.runtime.tables.shelf import Shelf

# Seconds between snapshots, so that a script which commits every step does not flood the storage.
_SNAPSHOT_GAP = 5.0
_STORAGE_WARNING = 60.0


class CommitStore:
    """`warn` may be called from any thread. Only the node that `saves` writes, but for shards."""

    def __init__(self, settings: Settings, warn: Callable[[str], None], shelf: Shelf) -> None:
        self.shelf = shelf
        self.vault = Vault(settings.commit_memory, bool(settings.state_dir))
        self._warn = warn
        self._changed = threading.Condition()
        self._saves = False
        self._hurried = False
        self._attempted = NO_COMMIT
        self._last_start = -_SNAPSHOT_GAP
        self._last_problem = ""
        self.is_leaving = False
        self._snapshots = None
        if settings.state_dir:
            from shoal.runtime.commits.snapshots import Snapshots

            self._snapshots = Snapshots(settings.state_dir)
            threading.Thread(target=self._save_in_background, daemon=True).start()

    @property
    def newest_name(self) -> Name:
        newest = self.vault.newest
        return newest[0].name if newest else NO_COMMIT

    def answer(
        self, question: Reserve | Written | Newest | Load | Revert | SettleTables
    ) -> Held | Denied:
        """Blocks only to load a snapshot, or to settle tables."""
        try:
            match question:
                case Reserve():
                    return Held(buffer=self.vault.reserve(question))
                case Written():
                    self.vault.note_written(question)
                    self._wake()
                    return Held()
                case Revert(name):
                    self.vault.revert(name)
                case Load() if self._snapshots:
                    self.vault.revert(None)
                    with self.shelf.settling:
                        self._snapshots.load(self.vault, self.shelf, self._warn, question)
                case SettleTables(rolls_back):
                    self._settle_tables(rolls_back)
            commit, buffer = self.vault.newest or (None, None)
            return Held(
                commit,
                buffer,
                previous=self.vault.previous[0] if self.vault.previous else None,
                is_leaving=self.is_leaving,
                may_save=bool(self._snapshots) and self._is_idle() and not self._time_to_wait(),
                must_save=bool(self._snapshots) and self._hurried,
            )
        except Exception as error:  # Storage libraries raise whatever they like.
            return Denied(type(error).__name__, str(error))

    def take_charge(self, saves: bool) -> None:
        self._saves = saves
        self._wake()

    def hurry(self) -> None:
        """The node is about to go, so each commit is saved at once from now on."""
        self._hurried = True
        self._wake()

    def flush(self, timeout: float) -> None:
        self.hurry()
        with self._changed:
            if not self._changed.wait_for(self._is_idle, timeout):
                self._warn("there was no time to save the last commit; raise --grace-period")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _settle_tables(self, rolls_back: bool) -> None:
        """It waits for the last snapshot, which reads the rows that would change."""
        commit = self.vault.newest[0] if self.vault.newest else None
        with contextlib.ExitStack() as held:
            while not self.shelf.settling.acquire(timeout=_STORAGE_WARNING):
                self._warn(
                    "a commit of the tables is waiting for their last snapshot to be written"
                )
            held.callback(self.shelf.settling.release)
            if self.vault.previous and self.vault.previous[0].shards:
                self.vault.previous = None  # Its rows are about to be overwritten.
            self.shelf.settle(commit, rolls_back)
            if commit and commit.snapshot_id and commit.shards and not rolls_back:
                threading.Thread(
                    target=self._save_tables, args=(commit, held.pop_all()), daemon=True
                ).start()
        self._wake()

    def _save_tables(self, commit: Commit, held: contextlib.ExitStack) -> None:
        assert self._snapshots
        with held:
            self._attempt(self._snapshots.write_tables, commit, self.shelf)
        self._wake()

    def _attempt(self, write: Callable[..., None], *arguments: object) -> None:
        assert self._snapshots
        problem = ""
        try:
            write(*arguments)
        except Exception as error:
            problem = getattr(error, "strerror", None) or repr(error)
        if problem and (problem != self._last_problem or self._hurried):
            where = self._snapshots.location
            self._warn(f"cannot write a snapshot to {where}: {problem}; earlier ones stand")
        self._last_problem = problem

    def _is_idle(self) -> bool:
        return not self._is_due() and not self.shelf.settling.locked()

    def _is_due(self) -> bool:
        newest = self.vault.newest
        return bool(self._snapshots and newest and self._is_wanted(newest[0]))

    def _is_wanted(self, commit: Commit) -> bool:
        # A commit of generation 0 came from storage.
        is_ours = commit.snapshot_id if commit.part_count else self._saves and commit.generation
        return bool(is_ours) and commit.name != self._attempted

    def _time_to_wait(self) -> float:
        return max(0, self._last_start + _SNAPSHOT_GAP - time.monotonic())

    def _is_urgent(self) -> bool:
        newest = self.vault.newest
        return self._hurried or bool(newest and newest[0].snapshot_id and self._is_due())

    def _save_in_background(self) -> None:
        assert self._snapshots
        while True:
            with self._changed:
                self._changed.wait_for(self._is_urgent, self._time_to_wait())
                self._changed.wait_for(self._is_due)
            self._last_start = time.monotonic()
            with self.vault.pin() as pinned:
                if pinned and self._is_wanted(pinned[0]):
                    self._attempt(self._snapshots.write, *pinned)
                    self._attempted = pinned[0].name
            self._wake()
