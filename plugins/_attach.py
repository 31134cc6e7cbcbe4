"""Loads a framework's adapter once the script has imported the framework. It must stay light."""

import functools
import importlib
import os
from types import ModuleType

import wrapt

from shoal.runtime.base.settings import read_settings

# Each of these is first imported after torch, and so after `attach` has run. Hugging Face's
# Trainer is not, so Accelerate's adapter loads that one.
_ADAPTERS = {
    "accelerate.state": "accelerate",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


@functools.cache
def attach() -> None:
    """Protects Hugging Face's Trainer, Lightning's and Accelerate, even under `--no-attach`.

    Call it before the script makes any of their objects. It does nothing in a job that has neither
    `--min-np` nor `--state-dir`.
    """
    if "SHOAL_ELASTIC" in os.environ or read_settings(os.environ).state_dir:
        for module, adapter in _ADAPTERS.items():
            when_imported(module, adapter)


def when_imported(module: str, adapter: str) -> None:
    def load(imported: ModuleType) -> None:
        importlib.import_module(f"shoal.torch._integrations.{adapter}").attach(imported)

    wrapt.register_post_import_hook(load, module)
