"""What `import torch` runs, through the `torch.backends` entry point. It must stay light."""

import os
from typing import Any


def register() -> None:
    """Makes `init_process_group("shoal")` work."""
    import torch.distributed as dist

    if dist.is_available() and "shoal" not in dist.Backend.backend_list:
        dist.Backend.register_backend("shoal", _create, extended_api=True, devices=["cpu", "cuda"])
        if "SHOAL_ELASTIC" in os.environ:
            _meet_without_a_store()
        if "SHOAL_DAEMON" in os.environ:
            _attach_if_wanted()


def _attach_if_wanted() -> None:
    from shoal._attach import attach
    from shoal.runtime.base.settings import read_settings

    settings = read_settings(os.environ)
    if settings.attach and ("SHOAL_ELASTIC" in os.environ or settings.state_dir):
        attach()


def _create(options: Any, backend_options: object) -> object:
    from shoal.torch._backend.forming import create_group

    return create_group(options)


def _meet_without_a_store() -> None:
    """An elastic job has no rank that lasts, and so none that could serve torch's store."""
    from torch.distributed.rendezvous import _rendezvous_handlers

    def meet(url: str, **options: Any) -> Any:
        from shoal.torch._backend.forming import elastic_rendezvous

        return iter([elastic_rendezvous()])

    _rendezvous_handlers["env"] = meet
