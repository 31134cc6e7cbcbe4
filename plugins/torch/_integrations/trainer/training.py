"""Runs Hugging Face's `Trainer` in the elastic loop.

Trainer's own code sets training up, runs each epoch and finishes. This adapter takes the place of
the few lines between those, so that it can start an epoch again at any step.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from accelerate.optimizer import AcceleratedOptimizer

from shoal._collectives import session
from shoal._collectives.ops import Sum
from shoal._elastic.loop import Loop
from shoal.torch._integrations import accelerate
from shoal.torch._integrations.frozen import FrozenWeights
from shoal.torch._integrations.trainer.batches import Batches
from shoal.torch._integrations.trainer.checkpoints import save_whole
from shoal.torch._integrations.trainer.progress import Progress
from shoal.torch.elastic.state import TorchState


class _IsSetUp(Exception):
    pass


def train_in_loop(trainer: Any, set_up: Callable[..., Any], **arguments: Any) -> Any:
    stop = mock.patch.object(trainer.callback_handler, "on_train_begin", side_effect=_IsSetUp)
    with stop, contextlib.suppress(_IsSetUp):
        set_up(**arguments)
    started = time.time()
    training = _Training(trainer, arguments, started)
    with training.adapted(), Loop(training.state) as loop:
        while loop.resume():
            try:
                training.go_on()
                loop.finish()
            except Exception as error:
                loop.recover(error)
    # All ranks have the same totals, so a fault cannot get between training and its result.
    with mock.patch.object(trainer, "store_flos"):
        training.begin()
        return trainer._finalize_training(None, training.progress.samples, started)


class _Training:
    def __init__(self, trainer: Any, arguments: dict[str, Any], started: float) -> None:
        self._trainer, self._model = trainer, trainer.model_wrapped
        self._checkpoint = arguments["resume_from_checkpoint"]
        self._common = {
            "model": self._model,
            "trial": None,
            "ignore_keys_for_eval": arguments["ignore_keys_for_eval"],
            "start_time": started,
        }
        self._batches = Batches(trainer)
        self.progress = Progress(trainer, self._batches)
        self._frozen = FrozenWeights(self._model) if _is_peft(trainer.model) else None
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self.state = TorchState(
            self._model,
            optimizer,
            scaler=trainer.accelerator.scaler,
            frozen=self._frozen,
            progress=self.progress,
        )
        self._is_late = session.is_late()
        self._stock_chores = trainer._maybe_log_save_evaluate
        self._counted_step = trainer.state.global_step

    def adapted(self) -> contextlib.ExitStack:
        trainer, stack = self._trainer, contextlib.ExitStack()
        methods: dict[str, Any] = self._batches.methods() | {
            "_maybe_log_save_evaluate": self._after_step_or_epoch,
            "_evaluate": self._marking(trainer._evaluate),
            "_save_checkpoint": self._marking(
                functools.partial(save_whole, trainer, trainer._save_checkpoint)
            ),
            "_get_grad_norm": self._sharing_totals(trainer._get_grad_norm),
            # The totals are shared already.
            "store_flos": lambda: None,
        }
        stack.enter_context(mock.patch.multiple(trainer, **methods))
        stack.enter_context(self._batches.weighted_backward())
        if self._frozen:
            stack.callback(self._frozen.close)
        return stack

    def go_on(self) -> None:
        """From wherever the state is, to the end."""
        trainer, progress = self._trainer, self.progress
        if self._frozen:
            self._frozen.agree()
        self._model.zero_grad()
        self._counted_step, trainer.current_flos = trainer.state.global_step, 0
        self.begin()
        if progress.must_evaluate_first:
            trainer._evaluate(None, self._common["ignore_keys_for_eval"], skip_scheduler=True)
            progress.must_evaluate_first = False
        self._do_chores()
        while progress.open_epoch():
            self._run_epoch()

    def begin(self) -> None:
        """Callbacks set themselves up for their rank, so they do again when it becomes rank 0."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        trainer.state.is_world_process_zero = is_first = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        callbacks = self.progress.callbacks
        if callbacks.has_begun and (callbacks.was_first or not is_first):
            return
        is_apart = callbacks.has_begun or self._is_late
        control = vars(trainer.control).copy()
        with accelerate.alone() if is_apart else contextlib.nullcontext():
            is_in_epoch = self.progress.steps and not callbacks.has_begun
            with callbacks.beginning(is_first):
                trainer.control = handler.on_train_begin(
                    trainer.args, trainer.state, trainer.control
                )
                if is_in_epoch:
                    handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        vars(trainer.control).update({name: True for name, is_set in control.items() if is_set})

    def _run_epoch(self) -> None:
        trainer, progress, batches = self._trainer, self.progress, self._batches
        if not progress.steps:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
        control = trainer.control
        is_cut = progress.steps and (control.should_training_stop or control.should_epoch_stop)
        # Trainer skips to a step only with a checkpoint, from which it wants only the generators.
        checkpoint = self._checkpoint if progress.is_as_set_up else os.devnull
        with mock.patch.object(trainer.args, "ignore_data_skip", False):
            trainer._run_epoch(
                epoch=progress.epoch,
                epochs_trained=progress.epoch,
                train_dataloader=batches.starting_at(0),
                steps_in_epoch=len(batches),
                num_update_steps_per_epoch=progress.steps if is_cut else batches.steps_per_epoch,
                steps_trained_in_current_epoch=progress.steps * batches.layout.positions,
                resume_from_checkpoint=checkpoint,
                **self._common,
            )

    def _after_step_or_epoch(
        self, _: object, grad_norm: Any, *__: object, learning_rate: float | None = None
    ) -> None:
        """The callbacks have decided what to log, evaluate and save, and none of it has begun."""
        progress, step = self.progress, self._trainer.state.global_step
        progress.is_as_set_up = False
        if grad_norm is not None:
            progress.grad_norm, progress.learning_rate = float(grad_norm), learning_rate
        if step > self._counted_step:
            self._counted_step, progress.steps = step, progress.steps + 1
            self.state.step_done()
        else:
            progress.is_epoch_over = True
            self.state._note_step(is_needed=True)
        self._do_chores()

    def _do_chores(self) -> None:
        trainer, progress = self._trainer, self.progress
        control = trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            self._stock_chores(
                trainer._tr_loss,
                progress.grad_norm,
                epoch=progress.epoch,
                learning_rate=progress.learning_rate,
                **self._common,
            )
            self.state._note_step(is_needed=True)

    def _marking(self, chore: Callable[..., Any]) -> Callable[..., Any]:
        """A recovery then repeats only the chore that was cut short."""

        def mark_and_call(*arguments: Any, **options: Any) -> Any:
            self.state._note_step(is_needed=True)
            return chore(*arguments, **options)

        return mark_and_call

    def _sharing_totals(self, before_update: Callable[..., Any]) -> Callable[..., Any]:
        """Trainer sums these on each rank until it logs, so a death would lose a part."""

        def share_and_call(*arguments: Any, **options: Any) -> Any:
            trainer = self._trainer
            sums = np.array([trainer._tr_loss.item() / session.size(), trainer.current_flos])
            session.queue.allreduce(sums, sums, Sum, 1.0, 1.0, "trainer totals", None, None, True)
            trainer._tr_loss.fill_(sums[0])
            trainer.state.total_flos += sums[1].item()
            trainer.current_flos = 0
            return before_update(*arguments, **options)

        return share_and_call


def _is_peft(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))
