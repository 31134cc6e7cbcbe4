"""Makes another package's name lead to Shoal's modules, the very same objects."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import shoal


class _Aliases(MetaPathFinder, Loader):
    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(f"{self._package}.") and importlib.util.find_spec(self._own(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._own(module.__name__))

    def _own(self, name: str) -> str:
        # Keras 3 has one interface for all its backends.
        return "shoal" + name.removeprefix(self._package).replace(".tensorflow.keras", ".keras")


def stand_in_for(package: str, version: str) -> None:
    """`version` is that of the interface, which libraries check."""
    vars(sys.modules[package]).update(__version__=version, run=shoal.run)
    sys.meta_path.insert(0, _Aliases(package))
