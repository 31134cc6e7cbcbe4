"""Finds modules by the names that they had in earlier releases, since pickles hold those."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module that is not listed has moved with its package.
_MOVED = {
    "shoal._common": "shoal._collectives",
    "shoal._common.joining": "shoal._joining",
    "shoal._gossip": "shoal._decentralized",
    "shoal.runtime.errors": "shoal.runtime.base.errors",
    "shoal.runtime.tables": "shoal.runtime.protocol",
    "shoal.runtime.tables.messages": "shoal.runtime.protocol.tables",
    "shoal.runtime.topology": "shoal._decentralized",
    "shoal.torch.elastic._base": "shoal._elastic.state",
    "shoal.torch.elastic._object_state": "shoal._elastic.object_state",
    "shoal.torch.elastic._run": "shoal._elastic.loop",
}


class _Finder:
    """It is asked last, so it costs other imports nothing."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name in _MOVED or name.rpartition(".")[0] in _MOVED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package, _, last = module.__name__.rpartition(".")
        moved = importlib.import_module(_MOVED.get(module.__name__) or f"{_MOVED[package]}.{last}")
        vars(module)["__getattr__"] = moved.__getattribute__


sys.meta_path.append(_Finder())
