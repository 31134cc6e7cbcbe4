"""Answers workers' requests about commits, and says what is in the state directory."""

from collections.abc import Callable

from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.commits import (
    NO_COMMIT,
    Denied,
    Held,
    Hurry,
    Load,
    Name,
    Newest,
    Reserve,
    Revert,
    Saved,
    Written,
)
from shoal.runtime.protocol.tables import SettleTables
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.shard_store import ShardStore

# The exit status when the last commit could not be saved: EX_IOERR.
UNSAVED = 74


class CommitStore:
    """`warn` may be called from any thread. Making one does not touch the storage."""

    def __init__(
        self, settings: Settings, warn: Callable[[str], None], shard_store: ShardStore
    ) -> None:
        self.shard_store = shard_store
        self.checkpoints = InMemoryCheckpoints(settings.commit_memory, bool(settings.state_dir))
        self.is_leaving = False
        self._warn = warn
        self._saver = None
        if settings.state_dir:
            from shoal.runtime.storage.saver import Saver  # Here, so that other jobs start sooner.

            self._saver = Saver(settings, warn, self.checkpoints, shard_store)
        self._news = ""

    @property
    def newest_name(self) -> Name:
        newest = self.checkpoints.newest
        return newest[0].name if newest else NO_COMMIT

    @property
    def saved(self) -> Saved | None:
        """The newest snapshot that this node knows to be whole, having written or loaded it."""
        return self._saver.saved if self._saver else None

    @property
    def problem(self) -> str:
        """Why the last write failed, if it did."""
        return self._saver.problem if self._saver else ""

    def answer(
        self, request: Reserve | Written | Newest | Load | Revert | Hurry | SettleTables
    ) -> Held | Denied:
        """Blocks only to load a snapshot, or to settle tables."""
        saver = self._saver
        if not isinstance(request, Load):
            self._say_where_training_begins()
        try:
            match request:
                case Reserve():
                    return Held(buffer=self.checkpoints.reserve(request))
                case Written():
                    self.checkpoints.note_written(request)
                    if saver:
                        saver.wake()
                    return Held()
                case Revert(name):
                    self.checkpoints.revert(name)
                case Hurry() if saver:
                    saver.hurry_aloud()
                case Load() if saver:
                    self.checkpoints.revert(None)
                    news = saver.load(request)
                    self._news = "" if request.node else news
                case SettleTables(rolls_back):
                    self._settle_tables(rolls_back)
            commit, buffer = self.checkpoints.newest or (None, None)
            return Held(
                commit,
                buffer,
                previous=self.checkpoints.previous[0] if self.checkpoints.previous else None,
                is_leaving=self.is_leaving,
                may_save=bool(saver and saver.may_save),
                must_save=bool(saver and saver.is_hurried),
            )
        except Exception as error:  # Storage libraries raise whatever they like.
            return Denied(type(error).__name__, str(error))

    def check(self) -> None:
        """Blocks, and raises OSError unless this node can write to the state directory."""
        if self._saver:
            self._saver.directory.check()

    def take_charge(self, saves: bool) -> None:
        if self._saver:
            self._saver.take_charge(saves)

    def hurry(self) -> None:
        """The node is about to go, so each commit is saved at once from now on."""
        if self._saver:
            self._saver.hurry()

    def flush(self, timeout: float) -> bool:
        """Blocks. Returns whether all that this node had to write is in storage."""
        if not self._saver:
            return True
        is_saved = self._saver.flush(timeout)
        if not self.is_leaving:  # Otherwise the job may go on elsewhere.
            self._saver.directory.release()
        return is_saved

    def note_obtained(self) -> None:
        """A commit has come from another node, so the job has been under way."""
        if self._saver:
            self._saver.directory.was_claimed = True

    def _settle_tables(self, rolls_back: bool) -> None:
        if self.checkpoints.previous and self.checkpoints.previous[0].shards:
            self.checkpoints.previous = None  # Its rows are about to be overwritten.
        if self._saver:
            self._saver.settle_tables(rolls_back)
        else:
            with self.shard_store.settling:
                self.shard_store.settle(
                    self.checkpoints.newest[0] if self.checkpoints.newest else None, rolls_back
                )

    def _say_where_training_begins(self) -> None:
        """Not at the load itself, since the nodes may need several to agree on a snapshot."""
        news, self._news = self._news, ""
        if news and self.checkpoints.newest and not self.saved:
            news = "resuming from a snapshot that only some nodes see; give all one --state-dir"
        if news:
            self._warn(news)
