"""Attaches to Hugging Face's `Trainer`, if its set-up can follow a resize."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from shoal._collectives import session
from shoal._elastic.loop import is_running
from shoal.torch._integrations import accelerate, notices
from shoal.torch._integrations.trainer.training import train_in_loop

_NAME = "Hugging Face's Trainer"
_has_trained = False


def attach(module: ModuleType) -> None:
    train = module.Trainer.train

    @functools.wraps(train)
    def protected(
        trainer: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **more: Any
    ) -> Any:
        global _has_trained
        reason, _has_trained = _obstacle(trainer, trial), True
        if reason:
            notices.decline(_NAME, reason)
            return train(trainer, resume_from_checkpoint, trial, *rest, **more)
        notices.announce(_NAME)
        _undo_evaluation_set_up(trainer)
        inner = functools.partial(train_in_loop, trainer, trainer._inner_training_loop)
        with mock.patch.object(trainer, "_inner_training_loop", inner):
            # A newcomer's state comes from the others, who may be deleting that checkpoint.
            checkpoint = None if session.is_late() else resume_from_checkpoint
            return train(trainer, checkpoint, trial, *rest, **more)

    module.Trainer.train = protected
    for name in ("evaluate", "predict"):
        setattr(module.Trainer, name, _alone_if_late(getattr(module.Trainer, name)))
    if not accelerate.obstacle():
        arguments: Any = transformers.TrainingArguments
        arguments.local_process_index = property(lambda _: accelerate.place_in_node())


def _alone_if_late(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a script that evaluates before it trains."""

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        if not session.is_late():
            return method(*arguments, **options)
        with accelerate.alone(num_processes=1):
            return method(*arguments, **options)

    return call


def _undo_evaluation_set_up(trainer: Any) -> None:
    """After `evaluate()`, Trainer takes the model for prepared, and each rank would train alone."""
    parts = trainer.model_wrapped.modules()
    is_replicated = any(isinstance(each, DistributedDataParallel) for each in parts)
    if not is_replicated and vars(trainer.model).pop("_is_accelerate_prepared", False):
        trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
        trainer.model_wrapped = trainer.model
        notices.say(
            "the ranks average their gradients, which Trainer alone fails to do after evaluate()"
        )


def _obstacle(trainer: Any, trial: Any) -> str:
    """Why its result would depend on the number of ranks, or it could not resume."""
    if reason := notices.untested("transformers", "5.27") or accelerate.obstacle():
        return reason
    args, accelerator, stock = trainer.args, trainer.accelerator, transformers.Trainer
    replaced = [
        name
        for name in ("get_train_dataloader", "get_batch_samples", "_inner_training_loop")
        if getattr(type(trainer), name) is not getattr(stock, name)
    ]
    checks = {
        "only a script's first call of train() can be resumed": _has_trained,
        "it is inside elastic.run": is_running(),
        "it searches for hyperparameters": trial is not None,
        "it uses DeepSpeed": trainer.is_deepspeed_enabled,
        "it uses FSDP": trainer.is_fsdp_enabled,
        "its model is split among ranks": (
            accelerator.parallelism_config or trainer.is_distributed_loading_by_transformers
        ),
        f"{type(trainer).__name__} has its own {', '.join(replaced)}": replaced,
        "its dataset is a stream": (
            isinstance(trainer.train_dataset, torch.utils.data.IterableDataset)
            or not hasattr(trainer.train_dataset, "__len__")
        ),
        "its model has SyncBatchNorm": any(
            isinstance(each, torch.nn.SyncBatchNorm) for each in trainer.model.modules()
        ),
        "auto_find_batch_size is set": args.auto_find_batch_size,
        "enable_jit_checkpoint is set": args.enable_jit_checkpoint,
        "average_tokens_across_devices is off": not args.average_tokens_across_devices,
        "dataloader_in_order is off": not args.dataloader_in_order,
        "it samples by batch_rebalance": args.train_sampling_strategy == "batch_rebalance",
        "its optimizer steps during backward": any(
            each in str(args.optim).lower() for each in ("lomo", "layerwise")
        ),
        "split_batches is set": accelerator.split_batches,
        "dispatch_batches is set": accelerator.dispatch_batches,
        "even_batches is off": not accelerator.even_batches,
        "use_stateful_dataloader is set": accelerator.use_stateful_dataloader,
    }
    return next((reason for reason, holds in checks.items() if holds), "")
