"""Puts Accelerate on the `shoal` backend, and makes it follow the job's size."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from shoal._attach import when_imported
from shoal._collectives import session
from shoal._elastic import loop
from shoal.torch._integrations import notices

_NAME = "Accelerate"
_OTHER_ENGINES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}
# The attributes of its two kinds of state, which all objects of a kind share.
_shared: list[dict[str, Any]] = []
_other_engine = ""


def attach(module: ModuleType) -> None:
    """`module` is `accelerate.state`, and the rest of the package may still be loading."""
    construct = module.PartialState.__init__

    @functools.wraps(construct)
    def construct_on_shoal(self: Any, cpu: bool = False, **options: Any) -> None:
        if not module.PartialState._shared_state and _prepare(module):
            if not dist.is_initialized():
                dist.init_process_group("shoal")
            if options.get("backend") == "shoal":  # It adopts that group, but refuses its name.
                del options["backend"]
            # Or with no GPU, every rank would train alone as rank 0 of 1.
            cpu = cpu or not torch.accelerator.is_available()
        construct(self, cpu, **options)

    module.PartialState.__init__ = construct_on_shoal
    if module.PartialState._shared_state:
        _prepare(module)


def obstacle() -> str:
    """Why Accelerate cannot follow a resize, if it cannot."""
    if reason := notices.untested("accelerate", "1.16"):
        return reason
    if _other_engine:
        return f"it uses {_other_engine}"
    if dist.is_initialized() and dist.get_backend() != "shoal":
        return f'the script has made a process group on {dist.get_backend()}, and not on "shoal"'
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return f"it runs on {device.type}" if device and device.type != "cuda" else ""


@contextlib.contextmanager
def alone(**attributes: object) -> Iterator[None]:
    """Inside it, Accelerate does not communicate, and its states have these attributes."""
    from accelerate import DistributedType

    attributes["distributed_type"] = DistributedType.NO
    with contextlib.ExitStack() as stack:
        for each in filter(None, _shared):
            stack.enter_context(mock.patch.dict(each, attributes))
        yield


def place_in_node() -> int:
    """The local rank picks the GPU and never changes, so a node may be without local rank 0."""
    if session.has_joined():
        return session.place_in_node()[0]
    return max(session.local_rank(), session.is_late())


def _prepare(module: ModuleType) -> bool:
    global _other_engine
    for suffix, engine in _OTHER_ENGINES.items():  # Trainer sets these only for a moment.
        if os.environ.get(f"ACCELERATE_USE_{suffix}", "").lower() == "true":
            _other_engine = engine
    _watch_training()
    if is_possible := not obstacle():
        _follow_job(module)
    return is_possible


@functools.cache
def _watch_training() -> None:
    """Only its first backward shows whose loop a script trains in."""
    from accelerate import Accelerator

    backward = Accelerator.backward

    @functools.wraps(backward)
    def tell_and_backward(*arguments: Any, **options: Any) -> None:
        if not notices.has_decided():
            if not loop.is_running():
                notices.decline(_NAME, obstacle() or "the script's loop is not in elastic.run")
            elif reason := obstacle():
                raise RuntimeError(f"{_NAME} cannot run inside elastic.run, since {reason}")
            else:
                notices.announce(_NAME)
        backward(*arguments, **options)

    Accelerator.backward = tell_and_backward
    when_imported("transformers.trainer", "trainer")


@functools.cache
def _follow_job(module: ModuleType) -> None:
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    from shoal.torch._integrations import accelerate_loaders

    def renew() -> None:
        for each in filter(None, _shared):
            each.update(num_processes=session.size(), process_index=session.rank())
        if module.GradientState._shared_state:  # A loader that was cut short is still in there.
            module.GradientState().dataloader_references = [None]

    _shared.extend([module.PartialState._shared_state, module.AcceleratorState._shared_state])
    session.after_rendezvous.append(renew)
    module.PartialState.is_local_main_process = property(lambda _: place_in_node() == 0)
    Accelerator._do_sync = _accumulating_afresh(Accelerator._do_sync)
    for name in ("register_step_pre_hook", "register_step_post_hook"):  # The wrapper has none.
        setattr(AcceleratedOptimizer, name, _forwarded(name))
    accelerate_loaders.follow_job()


def _accumulating_afresh(count_pass: Callable[[Any], None]) -> Callable[[Any], None]:
    """Training goes on from the last optimizer step, so the passes since then are run again."""

    def reset_and_count(accelerator: Any) -> None:
        generation = session.generation()
        if vars(accelerator).setdefault("_shoal_generation", generation) != generation:
            accelerator._shoal_generation, accelerator.step = generation, 0
            for model in accelerator._models:
                model.zero_grad()
        count_pass(accelerator)

    return reset_and_count


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda wrapper, hook: getattr(wrapper.optimizer, name)(hook)
