"""Runs one call of Lightning's `fit` inside the elastic loop.

Lightning starts up as usual, until it asks for its first batch. From there on `Fit` calls the parts
of its loops, so that it can go on in the middle of an epoch with no hook repeated or left out.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._elastic import termination
from shoal._elastic.loop import Loop
from shoal.runtime.base.errors import StateError
from shoal.torch._backend import forming
from shoal.torch._integrations import notices
from shoal.torch._integrations.lightning.batches import Feeder, batch_size_of, sampler_of
from shoal.torch._integrations.lightning.progress import Progress, Stage, make_state
from shoal.torch._integrations.lightning.saves import Saves
from shoal.torch._integrations.lightning.strategy import own
from shoal.torch.elastic._extras import ModuleExtras
from shoal.torch.elastic.state import TorchState


class _Ready(Exception):
    """Lightning has asked for its first batch."""


class Fit:
    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer, self._module = pl, trainer, trainer.lightning_module
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._feeder, self._saves = Feeder(pl, trainer), Saves(pl, trainer)
        self._progress = Progress(pl, trainer, self._saves, self._adopt)
        self._first_accumulate = trainer.accumulate_grad_batches
        self._state: TorchState | None = None
        self._forward, self._val_limit = self._module.forward, trainer.limit_val_batches
        self._are_trained = self._trained_flags()
        self._metrics = [m for m in self._module.modules() if isinstance(m, pl.core.module.Metric)]
        self._was_zero = trainer.is_global_zero
        self._started_epoch = -1
        # Whether this rank's accumulators have had a batch of this epoch.
        self._is_primed = False
        # Whether a fault now would redo a validation or the end of an epoch.
        self._is_ahead = False
        self._updates_before_validation: list[int] = []

    def run(self, stock: Callable[[], None]) -> None:
        extras = ModuleExtras(self._trainer.strategy.model)
        # Its SIGTERM handler communicates, and would end the fit before the state is saved.
        self._trainer._signal_connector.teardown()
        with contextlib.ExitStack() as exits:
            self._patch(exits)
            exits.callback(self._feeder.close)
            exits.callback(setattr, self._trainer, "limit_val_batches", self._val_limit)
            try:
                stock()
            except _Ready:
                pass
            else:
                return
            self._state = make_state(self._pl, self._trainer, self._progress, extras)
            try:
                self._run_elastically(self._state)
            except SystemExit:
                # Callbacks may yet save, as rank 0 should if the whole job is stopping.
                own.is_apart = True
                if not termination.is_requested:
                    self._trainer.strategy.set_world_ranks()
                raise

    def _patch(self, exits: contextlib.ExitStack) -> None:
        epoch_loop, feeder, callbacks = self._epoch_loop, self._feeder, self._pl.callbacks
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (epoch_loop, "run", lambda stock, fetcher: stock(feeder)),
            (epoch_loop, "advance", self._advance),
            # It would swallow a fault.
            (epoch_loop, "_broadcast_sigterm_tensor", lambda stock: None),
            (epoch_loop.val_loop, "run", self._validate),
            (epoch_loop.automatic_optimization, "_make_closure", feeder.make_closure),
            (self._trainer._logger_connector, "on_batch_start", feeder.note_batch),
            (self._trainer.strategy, "all_gather", self._gather),
            (callbacks.ModelCheckpoint, "file_exists", self._saves.file_exists),
            (callbacks.ModelCheckpoint, "on_train_batch_end", self._saves.end_batch),
            (callbacks.Timer, "on_train_batch_end", self._saves.end_batch),
        ]
        for owner, name, wrapper in wrappers:
            exits.enter_context(mock.patch.object(owner, name, _around(owner, name, wrapper)))

    def _run_elastically(self, state: TorchState) -> None:
        self._started_epoch = self._trainer.current_epoch
        with Loop(state) as loop:
            while loop.resume():
                try:
                    self._take_place()
                    self._train()
                    loop.finish()
                except Exception as error:
                    loop.recover(error)
        self._trainer.strategy.set_world_ranks()

    def _train(self) -> None:
        fit_loop, epoch_loop, progress = self._fit_loop, self._epoch_loop, self._progress
        if progress.stage is not Stage.AFTER_FIT:
            with contextlib.suppress(StopIteration):
                if progress.stage is Stage.AFTER_STEP:
                    self._finish_step()
                while not epoch_loop.done:
                    epoch_loop.advance(self._feeder)
                    epoch_loop.on_advance_end(self._feeder)
            self._end_epoch()
        with contextlib.suppress(StopIteration):
            while not fit_loop.done:
                self._started_epoch, self._is_ahead = self._trainer.current_epoch, True
                fit_loop.on_advance_start()
                fit_loop.advance()
                self._end_epoch()
        fit_loop.on_run_end()
        progress.stage = Stage.AFTER_FIT

    def _advance(self, stock: Callable[[Any], None], feeder: Any) -> None:
        if self._state is None:
            return stock(_Unready())
        done = self._epoch_loop.batch_progress.current.ready
        if self._is_ahead and done % self._trainer.accumulate_grad_batches == 0:
            self._reach(Stage.BEFORE_BATCH)
            self._state.commit()
        self._saves.unfinished = []
        stock(feeder)
        self._is_primed = True
        if not self._epoch_loop._should_accumulate():
            self._reach(Stage.AFTER_STEP)
            self._state.step_done()
            if self._saves.unfinished or self._is_summary_due():
                self._state._note_step(is_needed=True)
            if self._saves.unfinished:  # Now the fault may be raised.
                self._trainer.strategy.barrier()
        return None

    def _is_summary_due(self) -> bool:
        return bool(self._epoch_loop.done or self._epoch_loop._should_check_val_fx(self._feeder))

    def _reach(self, stage: Stage) -> None:
        self._progress.stage, self._is_ahead = stage, False
        self._updates_before_validation = []

    def _validate(self, stock: Callable[[], Any]) -> Any:
        self._is_ahead = True
        if not self._updates_before_validation:
            self._updates_before_validation = [each.update_count for each in self._metrics]
        return stock()

    def _end_epoch(self) -> None:
        """Ranks must reduce the same metrics in the same order, though some came late."""
        results = self._epoch_loop._results
        keys = [key for key, each in results.items() if _is_reduced(each)]
        everyones = allgather_object(keys, "lightning metrics")
        for key in sorted(keys):
            results[key] = results.pop(key)
            if not all(key in each for each in everyones):
                results[key].reset()
        self._is_primed = False
        self._fit_loop.on_advance_end()

    def _gather(self, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._module._current_fx_name == "training_step" and session.size() != own.start_size:
            notices.say(
                "training_step gathers from all ranks, so its result differs from that on "
                f"{own.start_size} ranks until the job has so many again"
            )
        return stock(*args, **options)

    def _adopt(self, saved: dict[str, Any]) -> None:
        """Does what a process that has missed the job's past would have done in it."""
        trainer, call = self._trainer, self._pl.trainer.call
        layout = (saved["start_size"], saved["batch_size"])
        has_guessed_wrong = not own.has_trained and layout != (
            own.start_size,
            batch_size_of(trainer),
        )
        own.start_size = saved["start_size"]
        with trainer.strategy.apart():
            trainer.training = True
            if (
                has_guessed_wrong
                or saved["loaded_at"] != self._fit_loop._last_train_dl_reload_epoch
            ):
                self._load_data_again(saved)
            if not own.has_trained and saved["batches"] != trainer.num_training_batches:
                raise StateError(
                    f"the fit has had {saved['batches']} batches in an epoch, but this process's "
                    f"data gives {trainer.num_training_batches}"
                )
            if has_guessed_wrong:  # A schedule's length comes from the number of batches.
                assert self._state
                with mock.patch.object(trainer, "accumulate_grad_batches", self._first_accumulate):
                    trainer.strategy.setup_optimizers(trainer)
                self._state.optimizer = trainer.optimizers[0]
            is_in_epoch = self._progress.stage is not Stage.AFTER_FIT
            if is_in_epoch and trainer.current_epoch > self._started_epoch:
                self._started_epoch = trainer.current_epoch
                call._call_callback_hooks(trainer, "on_train_epoch_start")
                call._call_lightning_module_hook(trainer, "on_train_epoch_start")
                trainer.accumulate_grad_batches = saved["fields"]["accumulate_grad_batches"]

    def _load_data_again(self, saved: dict[str, Any]) -> None:
        """With the job's batch size, since scripts divide theirs by the number of ranks."""
        fit_loop = self._fit_loop
        fit_loop._combined_loader = None
        with (
            mock.patch.object(fit_loop.epoch_progress.current, "completed", saved["loaded_at"]),
            mock.patch.object(self._trainer.strategy, "batch_size", saved["batch_size"]),
        ):
            fit_loop.setup_data()

    def _take_place(self) -> None:
        """Clears away what an interruption has left half done, and follows the new ranks."""
        trainer, module, model = self._trainer, self._module, self._trainer.strategy.model
        own.has_trained, trainer.training, self._is_ahead = True, True, False
        trainer.strategy.set_world_ranks()
        # Lightning points `forward` at the step while DDP runs.
        module.forward, module._current_fx_name = self._forward, None
        model.require_backward_grad_sync = True
        if self._are_trained != (are_trained := self._trained_flags()):
            self._are_trained = are_trained
            forming._renew(model)
        self._feeder.start_size = own.start_size
        iter(self._feeder)
        loader = trainer.strategy.process_dataloader(trainer.train_dataloader)
        sampler_of(loader).set_epoch(self._fit_loop.epoch_progress.current.processed)
        self._clear_metrics()
        self._deal_validation()
        self._follow_rank_zero()

    def _trained_flags(self) -> list[bool]:
        return [each.requires_grad for each in self._module.parameters()]

    def _clear_metrics(self) -> None:
        connector = self._trainer._logger_connector
        connector._first_loop_iter, connector._current_fx = False, None
        self._epoch_loop.val_loop._results.clear()
        for metric, count in zip(self._metrics, self._updates_before_validation, strict=False):
            if metric.update_count != count:
                metric.reset()
        self._updates_before_validation = []
        for metric in (*self._metrics, *self._epoch_loop._results.values()):
            metric._computed = None
            if metric._is_synced:
                metric.unsync()

    def _deal_validation(self) -> None:
        trainer, val_loop = self._trainer, self._epoch_loop.val_loop
        if isinstance(self._val_limit, int):
            trainer.limit_val_batches = -(-self._val_limit * own.start_size // session.size())
        loaders, seen = val_loop._combined_loader, val_loop._seen_batches_per_dataloader
        can_aim = loaders is not None and None not in map(sampler_of, loaders.flattened)
        if can_aim and not trainer.reload_dataloaders_every_n_epochs:
            val_loop._data_source.instance = loaders  # The script's hook may be slow.
        if trainer.enable_validation:
            val_loop._combined_loader, trainer.validating = None, True
            val_loop.setup_data()
            val_loop._seen_batches_per_dataloader, trainer.training = seen, True
        if trainer._val_check_time_interval is not None:
            waited = trainer.strategy.broadcast(time.monotonic() - trainer._last_val_time)
            trainer._last_val_time = time.monotonic() - waited

    def _follow_rank_zero(self) -> None:
        trainer, bar = self._trainer, self._trainer.progress_bar_callback
        was_zero, self._was_zero = self._was_zero, trainer.is_global_zero
        if bar:
            bar.reset_dataloader_idx_tracker()
            if self._was_zero and not was_zero:
                bar.enable()
                bar.on_train_start(trainer, self._module)
                bar.on_train_epoch_start(trainer, self._module)
            elif was_zero and not self._was_zero:
                bar.disable()
        for logger in self._progress.loggers if was_zero != self._was_zero else ():
            logger._experiment = None
        if self._was_zero and not was_zero and self._saves.unfinished:
            # Lightning logs a step after it saves.
            trainer._logger_connector.update_train_step_metrics()

    def _finish_step(self) -> None:
        if self._saves.unfinished:
            self._is_ahead = True
            self._saves.finish()
        if (
            not all(allgather_object(self._is_primed, "lightning primed"))
            and self._is_summary_due()
        ):
            self._prime()
        self._epoch_loop.on_advance_end(self._feeder)

    def _prime(self) -> None:
        """One forward pass, so that no rank's hooks have to summarize an epoch of no batches."""
        trainer, buffers = self._trainer, [each.data for each in self._module.buffers()]
        kept = [each.clone() for each in buffers]
        with self._pl.utilities.seed.isolate_rng():
            batch, index = self._feeder.last_batch(), self._epoch_loop.batch_idx
            arguments = self._epoch_loop._build_kwargs({}, batch, index).values()
            with trainer.precision_plugin.train_step_context():
                call = self._pl.trainer.call
                call._call_lightning_module_hook(trainer, "training_step", *arguments)
        for buffer, value in zip(buffers, kept, strict=True):
            buffer.copy_(value)
        self._is_primed = True


class _Unready:
    def __next__(self) -> None:
        raise _Ready


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def call(*args: Any, **options: Any) -> Any:
        return wrapper(stock, *args, **options)

    return call


def _is_reduced(result: Any) -> bool:
    """Whether the end of the epoch communicates for this call of `self.log`."""
    sync = result.meta.sync
    communicates = not result.is_tensor or (sync.should and not sync.rank_zero_only)
    return bool(communicates and result.meta.on_epoch and not result.has_reset)
