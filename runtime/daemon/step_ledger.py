"""Compares what a node's workers have finished with what the node has saved."""

from shoal.runtime.protocol.requests import Stage
from shoal.runtime.protocol.stdio import Legacy
from shoal.runtime.storage.store import CommitStore


class StepLedger:
    def __init__(self, store: CommitStore) -> None:
        self._store = store
        self._saves = False
        # What the workers say once the node is about to go, and whether they have yet to.
        self._finished = 0
        self._awaits_word = self._has_urged = False

    def take_charge(self, saves: bool) -> None:
        self._saves = saves
        self._store.take_charge(saves)

    def begin_generation(self) -> None:
        self._finished, self._has_urged = 0, False

    def note_urging(self, are_workers_training: bool) -> None:
        """Once urged, they tell of every step, so a second time leaves nothing unknown."""
        if not self._has_urged:
            self._awaits_word, self._has_urged = are_workers_training, True

    def note(self, stage: Stage) -> None:
        if stage.name == "stopping":
            self._finished = stage.mark
        if stage.name in ("committed", "stopping"):
            self._awaits_word = False

    def legacy(self, generation: int, is_saved: bool) -> Legacy | None:
        """None if the node has never had a commit."""
        if not (newest := self._store.checkpoints.newest):
            return None
        return Legacy(
            generation,
            self._store.saved,
            finished=max(self._finished, newest[0].step or 0),
            is_finished_known=not self._awaits_word,
            is_in_charge=self._saves and not newest[0].part_count,
            problem="" if is_saved else self._store.problem or "there was no time to write it",
        )
