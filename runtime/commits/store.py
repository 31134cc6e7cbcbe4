"""Answers workers' questions about commits, and keeps the state directory up to date."""

import threading
import time
from collections.abc import Callable

from shoal.runtime.commits.messages import NO_COMMIT, Denied, Held, Name, Newest, Reserve, Written
from shoal.runtime.commits.vault import Vault
from shoal.runtime.control.settings import Settings

# Seconds between snapshots, so that a script which commits every step does not flood the storage.
_SNAPSHOT_GAP = 5.0


class CommitStore:
    """`warn` may be called from any thread. Of all nodes, only the one that `saves` writes."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self.vault = Vault(settings.commit_memory, bool(settings.state_dir))
        self._warn = warn
        self._changed = threading.Condition()
        self._saves = False
        self._hurried = False
        self._attempted = NO_COMMIT
        self._snapshots = None
        if settings.state_dir:
            from shoal.runtime.commits.snapshots import Snapshots

            self._snapshots = Snapshots(settings.state_dir)
            threading.Thread(target=self._save_in_background, daemon=True).start()

    @property
    def newest_name(self) -> Name:
        newest = self.vault.newest
        return newest[0].name if newest else NO_COMMIT

    def answer(self, question: Reserve | Written | Newest) -> Held | Denied:
        """Blocks only if it is asked for a snapshot."""
        try:
            match question:
                case Reserve():
                    return Held(buffer=self.vault.reserve(question))
                case Written():
                    self.vault.note_written(question)
                    self._wake()
                    return Held()
                case Newest(or_snapshot=True) if self._snapshots and not self.vault.newest:
                    self._snapshots.load(self.vault, self._warn)
            return Held(*self.vault.newest or ())
        except Exception as error:  # Storage libraries raise whatever they like.
            return Denied(type(error).__name__, str(error))

    def take_charge(self, saves: bool) -> None:
        self._saves = saves
        self._wake()

    def hurry(self) -> None:
        """The node is about to go, so each commit is saved at once from now on."""
        self._hurried = True
        self._wake()

    def flush(self, timeout: float | None) -> None:
        self.hurry()
        with self._changed:
            if not self._changed.wait_for(lambda: not self._is_due(), timeout):
                self._warn("there was no time to save the last commit; raise --grace-period")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _is_due(self) -> bool:
        # A commit of generation 0 came from storage.
        name = self.newest_name
        return bool(self._snapshots and self._saves and name[0] and name != self._attempted)

    def _save_in_background(self) -> None:
        assert self._snapshots
        last_start, last_problem = -_SNAPSHOT_GAP, ""
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._hurried, last_start + _SNAPSHOT_GAP - time.monotonic()
                )
                self._changed.wait_for(self._is_due)
            last_start, problem = time.monotonic(), ""
            with self.vault.pin() as (commit, descriptor):
                try:
                    self._snapshots.write(commit, descriptor)
                except Exception as error:
                    problem = getattr(error, "strerror", None) or repr(error)
            if problem and (problem != last_problem or self._hurried):
                where = self._snapshots.location
                self._warn(f"cannot write a snapshot to {where}: {problem}; earlier ones stand")
            last_problem, self._attempted = problem, commit.name
            self._wake()
