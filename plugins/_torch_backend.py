"""What `import torch` runs, through the `torch.backends` entry point. It must stay light."""

import functools
import os
import sys
import traceback
from typing import Any


def register() -> None:
    """Makes `init_process_group("shoal")` work."""
    import torch.distributed as dist

    if "SHOAL_IMPORT_JOURNAL" in os.environ:
        from shoal.runtime.base import import_journal

        import_journal.keep_if_asked()
    if dist.is_available() and "shoal" not in dist.Backend.backend_list:
        dist.Backend.register_backend("shoal", _create, extended_api=True, devices=["cpu", "cuda"])
        # From 2.16 torch hooks its flight recorder into other groups, and fails on one in Python.
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("shoal")
        for name in ("monitored_barrier", "split_group", "_new_process_group_helper"):
            _extend(name)
        if "SHOAL_ELASTIC" in os.environ:
            _meet_without_a_store()
        if "SHOAL_DAEMON" in os.environ:
            _attach_if_wanted()


def _extend(name: str) -> None:
    """Now, before a script can import the name. One that never asks for Shoal gets torch's own."""
    import torch.distributed as dist

    original = getattr(dist.distributed_c10d, name)

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        is_named = any(isinstance(each, str) and ":shoal" in each.lower() for each in arguments)
        if not (is_named or "shoal.torch._backend.group" in sys.modules):
            return original(*arguments, **options)
        from shoal.torch._backend import extended

        return getattr(extended, name)(original, *arguments, **options)

    for module in (dist, dist.distributed_c10d):
        if hasattr(module, name):
            setattr(module, name, call)


def _attach_if_wanted() -> None:
    from shoal._attach import attach
    from shoal.runtime.base.settings import read_settings

    if read_settings(os.environ).attach:
        attach()


def _create(options: Any, backend_options: object) -> object:
    from shoal.torch._backend.forming import create_group

    return create_group(options)


def _meet_without_a_store() -> None:
    """A group that can be resized has no rank that lasts, and so none to serve torch's store."""
    from torch.distributed.rendezvous import _rendezvous_handlers

    meet_at_rank_0 = _rendezvous_handlers["env"]

    def meet(url: str, **options: Any) -> Any:
        if os.environ.get("SHOAL_ELASTIC") != "late" and not _is_meeting_for_shoal():
            return meet_at_rank_0(url, **options)
        from shoal.torch._backend.forming import elastic_rendezvous

        return iter([elastic_rendezvous()])

    _rendezvous_handlers["env"] = meet


def _is_meeting_for_shoal() -> bool:
    """torch does not tell a rendezvous which backend it is for."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group":
            parts = str(frame.f_locals.get("backend")).lower().split(",")
            return all(part.endswith("shoal") for part in parts)
    return False
