"""Adds to a job's outcome what it has saved, and what it has not."""

from collections.abc import Sequence

import msgspec

from shoal.runtime.protocol.commits import Saved
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.elastic import UNFINISHED
from shoal.runtime.protocol.stdio import Legacy
from shoal.runtime.storage.store import UNSAVED


def with_legacy(outcome: JobResult, legacies: Sequence[Legacy], saved: Saved | None) -> JobResult:
    """`saved` is the newest snapshot. What nodes said that left earlier is out of date."""
    generation = max((each.generation for each in legacies), default=0)
    last = [each for each in legacies if each.generation == generation]
    if not (last or saved):
        return outcome
    loss = _loss(last, saved)
    if not (loss or outcome.status):
        return outcome
    kept = str(saved or "nothing is saved")
    reason = "; ".join(filter(None, [outcome.reason or "training has finished", loss, kept]))
    status = UNSAVED if loss and outcome.status in (0, UNFINISHED) else outcome.status
    return msgspec.structs.replace(outcome, status=status, reason=reason)


def _loss(legacies: Sequence[Legacy], saved: Saved | None) -> str:
    kept, finished = (saved and saved.step) or 0, max((e.finished for e in legacies), default=0)
    problem = next((each.problem for each in legacies if each.problem), "")
    if finished > kept:
        steps = (
            f"steps {kept + 1} to {finished} are" if finished > kept + 1 else f"step {finished} is"
        )
        return f"{steps} not saved, since {problem or 'no commit could be made in time'}"
    if problem:
        return f"the last commit is not saved, since {problem}"
    if legacies and not any(each.is_finished_known for each in legacies):
        return "any steps since the last snapshot are not saved, since no worker could say"
    return ""
