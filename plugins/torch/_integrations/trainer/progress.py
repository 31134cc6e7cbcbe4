"""All of a Hugging Face `Trainer` that training changes, apart from its model and optimizer."""

import io
import pickle
from typing import Any

import cloudpickle

from shoal.torch._integrations import notices
from shoal.torch._integrations.trainer.batches import Batches, Layout
from shoal.torch._integrations.trainer.callbacks import Callbacks

# What is kept as it is: of `Progress`, of the trainer (the last is TRL's), and of its state. The
# rest of that follows from the arguments, so a job that is run again can go further.
_OWN = ("epoch", "steps", "is_epoch_over", "must_evaluate_first", "grad_norm", "learning_rate")
_TRAINERS = (
    *("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    *("_initial_num_input_tokens_seen", "_total_train_tokens"),
)
_STATES = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


class Progress:
    def __init__(self, trainer: Any, batches: Batches) -> None:
        self._trainer, self._batches = trainer, batches
        self.callbacks, self._history = Callbacks(trainer), _History()
        self._lambdas = self._pickled_lambdas()
        self._plan()
        # The epoch, and its finished steps.
        self.epoch, self.steps = divmod(trainer.state.global_step, batches.steps_per_epoch)
        self.steps *= not trainer.args.ignore_data_skip
        self.is_epoch_over = self.epoch >= trainer.state.num_train_epochs
        self.must_evaluate_first = trainer.args.eval_on_start
        # Of the last step, for its line in the log.
        self.grad_norm: float | None = None
        self.learning_rate: float | None = None
        # Whether it is still where the script put it.
        self.is_as_set_up = True

    def open_epoch(self) -> bool:
        """Goes on to the next if this one is over. False when training is."""
        trainer = self._trainer
        if self.is_epoch_over:
            is_last = self.epoch + 1 >= trainer.state.num_train_epochs
            if is_last or trainer.control.should_training_stop:
                return False
            self.epoch, self.steps, self.is_epoch_over = self.epoch + 1, 0, False
            self._batches.order.seed = None
        return True

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "layout": tuple(self._batches.layout),
            "order": self._batches.order.seed,
            "own": _picked(self, _OWN),
            "trainer": _picked(trainer, _TRAINERS),
            "state": _picked(trainer.state, _STATES),
            "max_steps": trainer.state.max_steps,
            "control": vars(trainer.control),
            "loss": trainer._tr_loss.item(),
            "history": self._history.pickled(trainer.state.log_history),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "lambdas": self._lambdas,
            "callbacks": self.callbacks.changes(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, state = self._trainer, self._trainer.state
        if (layout := Layout(*saved["layout"])) != self._batches.layout:
            self._adopt(layout)
        self.is_as_set_up &= saved["state"]["global_step"] == state.global_step
        self._batches.order.seed = saved["order"]
        vars(self).update(saved["own"])
        vars(trainer).update(saved["trainer"])
        vars(state).update(saved["state"])
        vars(trainer.control).update(saved["control"])
        trainer._tr_loss.fill_(saved["loss"])
        self._history.load(saved["history"], state.log_history)
        if saved["lambdas"] and saved["lambdas"] != self._lambdas:
            self._lambdas = saved["lambdas"]
            trainer.lr_scheduler.lr_lambdas = pickle.loads(self._lambdas)
        trainer.lr_scheduler.load_state_dict(saved["scheduler"])
        self.callbacks.apply(saved["callbacks"])
        if state.global_step >= state.max_steps:
            trainer.control.should_training_stop = True
        elif state.global_step >= saved["max_steps"]:
            trainer.control.should_training_stop = False
            self.is_epoch_over = self.steps == self._batches.steps_per_epoch

    def _plan(self) -> None:
        trainer = self._trainer
        with self._batches.as_at_the_start():
            values = trainer.set_initial_training_values(trainer.args, self._batches)
        epochs, _, _, self.samples, _, _, max_steps = values
        trainer.state.init_training_references(trainer, max_steps, epochs, None)

    def _adopt(self, layout: Layout) -> None:
        """This process was set up for another number of ranks than the job started with."""
        trainer, self._batches.layout = self._trainer, layout
        notices.say(
            "each step keeps the batches that the job started with: "
            "{} ranks x {} micro-batches x {} samples".format(*layout)
        )
        trainer.args.gradient_accumulation_steps = layout.positions
        trainer._train_batch_size = trainer.state.train_batch_size = layout.batch_size
        self._plan()
        trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
        if trainer._created_lr_scheduler:
            groups = trainer.optimizer.param_groups
            options = [dict(group) for group in groups]  # A new scheduler sets the first rate.
            trainer.lr_scheduler = None
            trainer.callback_handler.lr_scheduler = trainer.create_scheduler(
                trainer.state.max_steps
            )
            for group, each in zip(groups, options, strict=True):
                group.update(each)

    def _pickled_lambdas(self) -> bytes:
        """A script's own schedule may depend on the number of ranks, and `state_dict` lacks it."""
        lambdas = getattr(self._trainer.lr_scheduler, "lr_lambdas", None)
        is_scripts = lambdas and not self._trainer._created_lr_scheduler
        return bytes(cloudpickle.dumps(lambdas)) if is_scripts else b""


def _picked(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


class _History:
    """The log only grows, so each entry is pickled once and not after every step."""

    def __init__(self) -> None:
        self._pickled, self._count = b"", 0

    def pickled(self, entries: list[Any]) -> bytes:
        if len(entries) < self._count:
            self._pickled, self._count = b"", 0
        self._pickled += b"".join(map(pickle.dumps, entries[self._count :]))
        self._count = len(entries)
        return self._pickled

    def load(self, pickled: bytes, entries: list[Any]) -> None:
        if pickled != self.pickled(entries):
            stream = io.BytesIO(pickled)
            entries.clear()
            while stream.tell() < len(pickled):
                entries.append(pickle.load(stream))
            self._pickled, self._count = pickled, len(entries)
