"""Attaches to Lightning's Trainer, and says which set-ups it cannot protect.

Lightning comes as two packages, so its classes are reached through `pl`, whichever that is.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from shoal._collectives import session
from shoal._elastic.loop import is_running
from shoal.torch._integrations import notices
from shoal.torch._integrations.lightning import batches
from shoal.torch._integrations.lightning.fit import Fit
from shoal.torch._integrations.lightning.strategy import Elastic, install, own

_NAME = "Lightning's Trainer"
_TESTED = "2.6"
# These replace parts of the model or the schedule, or run the loop themselves.
_RESTLESS = ("BatchSizeFinder", "LearningRateFinder", "ModelPruning", "StochasticWeightAveraging")
# Those of trainers that have asked for one device. Scripts use such a trainer to test on one rank,
# so it stays single until it fits.
_singles: weakref.WeakSet[Any] = weakref.WeakSet()
_has_fitted = False


def attach(module: ModuleType) -> None:
    if not (session.is_elastic() or session.settings().state_dir):
        return
    pl = sys.modules[module.__name__.removesuffix(".trainer.trainer")]
    untested = notices.untested(pl.__name__.partition(".")[0], _TESTED)
    wrapt.wrap_function_wrapper(module, "Trainer.fit", functools.partial(_fit, pl, untested))
    if not untested:
        connect = functools.partial(_connect, pl)
        wrapt.wrap_function_wrapper(module, "_AcceleratorConnector.__init__", connect)
        wrapt.wrap_function_wrapper(module, "_FitLoop.run", functools.partial(_run, pl))


def _connect(pl: Any, stock: Callable[..., None], connector: Any, args: Any, options: Any) -> None:
    stock(*args, **options)
    kind = type(connector.strategy)
    if kind is pl.strategies.DDPStrategy:
        install(pl, connector, connector.strategy)
    elif kind is pl.strategies.SingleDeviceStrategy and options["strategy"] == "auto":
        if options["devices"] == "auto" and not is_running():
            install(pl, connector, pl.strategies.DDPStrategy())
        else:
            _singles.add(connector)


def _fit(
    pl: Any, untested: str, stock: Callable[..., None], trainer: Any, args: Any, options: Any
) -> None:
    if is_running():  # Such as a probe that a callback fits.
        return stock(*args, **options)
    if (connector := trainer._accelerator_connector) in _singles:
        _singles.remove(connector)
        install(pl, connector, pl.strategies.DDPStrategy())
    if not isinstance(trainer.strategy, Elastic):
        kind = type(trainer.strategy).__name__
        _decline(reason := untested or f"its strategy is {kind}, and not DDPStrategy itself")
        if trainer.world_size == 1 < session.size():
            raise RuntimeError(
                f"each of {session.size()} ranks would train a model of its own, since {reason}; "
                'give Trainer strategy="ddp" and its devices, or launch with --no-attach'
            )
    return stock(*args, **options)


def _run(pl: Any, stock: Callable[[], None], fit_loop: Any, args: Any, options: Any) -> None:
    global _has_fitted
    trainer = fit_loop.trainer
    if is_running() or not isinstance(trainer.strategy, Elastic):
        return stock()
    fit_loop.setup_data()
    reason, _has_fitted = _obstacle(pl, trainer) or batches.obstacle(pl, trainer), True
    if reason:
        _decline(reason)
        return stock()
    notices.announce(_NAME)
    if pl.utilities.model_helpers.is_overridden("on_load_checkpoint", trainer.lightning_module):
        notices.say(
            "a recovery calls no on_load_checkpoint, so keep what training needs in buffers"
        )
    return Fit(pl, trainer).run(stock)


def _decline(reason: str) -> None:
    if own.has_trained:
        notices.say(
            f"only the script's first fit is protected: this one takes its batches as "
            f"{session.size()} ranks would, and a fault ends the job"
        )
    else:
        notices.decline(_NAME, reason)


def _obstacle(pl: Any, trainer: Any) -> str:
    """Why its result would depend on the number of ranks, or a newcomer could not follow."""
    strategy, module, backend = trainer.strategy, trainer.lightning_module, dist.get_backend()
    kinds = tuple(getattr(pl.callbacks, name) for name in _RESTLESS)
    restless = [type(each).__name__ for each in trainer.callbacks if isinstance(each, kinds)]
    checks = {
        f"it has the callback {', '.join(restless)}": restless,
        "only a script's first fit can be resumed": _has_fitted,
        f"the script has made a process group on {backend}": "shoal" not in backend,
        "its module optimizes manually": not module.automatic_optimization,
        "its module has SyncBatchNorm": any(
            isinstance(each, torch.nn.SyncBatchNorm) for each in module.modules()
        ),
        "its optimizer is sharded": any(
            hasattr(each, "consolidate_state_dict") for each in trainer.optimizers
        ),
        "DDP's communication hook has state": strategy._ddp_comm_state is not None,
        # It cannot accumulate gradients in its first step.
        "DDP's graph is static": strategy.model.static_graph,
    }
    return next((reason for reason, holds in checks.items() if holds), "")
