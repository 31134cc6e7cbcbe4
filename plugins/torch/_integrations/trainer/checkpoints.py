"""Makes a checkpoint of Hugging Face's `Trainer` appear only once it is whole."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from transformers.trainer_utils import rotate_checkpoints

from shoal._collectives import session
from shoal._collectives.meeting import meet

_STAGING = ".saving-"


def save_whole(trainer: Any, save: Callable[..., None], model: Any, trial: None) -> None:
    """Collective. `save` is the trainer's own method, which writes in place."""
    args, state = trainer.args, trainer.state
    folder, name = Path(trainer._get_output_dir(trial)), f"checkpoint-{state.global_step}"
    # A rank that the job has given up may still be writing to the last generation's.
    staging = folder / f"{_STAGING}{session.generation()}"
    best = state.best_model_checkpoint
    with mock.patch.multiple(
        trainer, _get_output_dir=lambda trial: str(staging), _push_from_checkpoint=lambda _: None
    ):
        save(model, trial)
    meet("a checkpoint's files")
    candidate = os.path.join(trainer._get_output_dir(trial), f"checkpoint-{state.best_global_step}")
    is_there = state.best_global_step == state.global_step or os.path.exists(candidate)
    state.best_model_checkpoint = candidate if is_there else best
    # Where all nodes save into one folder, one of them is enough.
    if session.rank() == 0:
        _publish(trainer, staging / name, folder / name)
    meet("a checkpoint")
    if args.save_on_each_node:
        if args.should_save and (staging / name).exists():
            _publish(trainer, staging / name, folder / name)
        meet("each node's checkpoint")
    elif session.place_in_node()[0] == 0:  # On a disk of its own, it has its ranks' generators.
        shutil.rmtree(staging, ignore_errors=True)
    if args.push_to_hub:
        trainer._push_from_checkpoint(str(folder / name))


def _publish(trainer: Any, staged: Path, final: Path) -> None:
    trainer.state.save_to_json(str(staged / "trainer_state.json"))
    if final.exists():  # From before a rollback, or with files that a subclass has put there.
        older = final.rename(staged.with_name("older"))
        for each in older.iterdir():
            if not (staged / each.name).exists():
                each.rename(staged / each.name)
    staged.rename(final)
    for each in final.parent.glob(f"{_STAGING}*"):
        shutil.rmtree(each, ignore_errors=True)
    best = trainer.state.best_model_checkpoint
    rotate_checkpoints(str(final.parent), trainer.args.save_total_limit, best, use_mtime=True)
