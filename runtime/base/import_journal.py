"""A worker's notes on what it imports, from which a fork server prepares the next restart.

Each line is a JSON pair of a kind and a value:

    ["installed", name]     a library's module, in the order in which the imports began
    ["own", name]           any other module, which a library might find in place of its own
    ["environment", {...}]  all variables, as the imports that follow found them
"""

import contextlib
import inspect
import json
import os
import sys
import sysconfig
import threading
import time
from collections import deque
from importlib.machinery import ModuleSpec

# It names the file, and is set in one worker of a node.
VARIABLE = "SHOAL_IMPORT_JOURNAL"

_PAUSE = 0.2


def keep_if_asked(with_the_past: bool = True) -> None:
    if path := os.environ.pop(VARIABLE, None):
        sys.meta_path.insert(0, _Journal(path, list(sys.modules) if with_the_past else []))


class _Journal:
    """It finds no module. It writes from a thread, since nothing tells it when an import ends."""

    def __init__(self, path: str, imported: list[str]) -> None:
        self._path = path
        self._standard_library = sysconfig.get_path("stdlib") + os.sep
        self._variables = _raw_variables().copy()
        self._pending = deque[str | dict[str, str]]([dict(os.environ), *imported])
        self._writer: threading.Thread | None = None
        self._write_soon()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if _raw_variables() != self._variables:
            self._variables = _raw_variables().copy()
            self._pending.append(dict(os.environ))
        self._pending.append(name)
        self._write_soon()

    def _write_soon(self) -> None:
        if not (self._writer and self._writer.is_alive()):
            self._writer = threading.Thread(target=self._write, name="shoal-imports", daemon=True)
            with contextlib.suppress(RuntimeError):  # Python is shutting down.
                self._writer.start()

    def _write(self) -> None:
        while count := len(self._pending):
            time.sleep(_PAUSE)
            entries = self._take(count)
            # That is how a script hides a library from the others.
            entries += [("own", name) for name, each in sys.modules.copy().items() if each is None]
            # Without the notes, a restart is only slower.
            with contextlib.suppress(OSError), open(self._path, "a") as file:
                file.write("".join(json.dumps(entry) + "\n" for entry in entries))

    def _take(self, count: int) -> list[tuple[str, object]]:
        """Stops at a library that is still being imported, which might be running the job."""
        entries: list[tuple[str, object]] = []
        while count and self._pending:
            if isinstance(item := self._pending[0], dict):
                entries.append(("environment", item))
            elif (spec := _spec_of(item)) and spec.name == item and spec.has_location:
                is_installed = self._is_installed(spec)
                if is_installed and is_being_imported(item):
                    break
                entries.append(("installed" if is_installed else "own", item))
            self._pending.popleft()
            count -= 1
        return entries

    def _is_installed(self, spec: ModuleSpec) -> bool:
        path = spec.origin or ""
        return (
            path.startswith(self._standard_library)
            or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
            or spec.name.partition(".")[0] == "shoal"
        )


def _raw_variables() -> dict[bytes, bytes]:
    """They compare a hundred times faster than `os.environ`, and there are thousands of imports."""
    return getattr(os.environ, "_data", {})


def _spec_of(name: str) -> ModuleSpec | None:
    """Does not wake a module that loads itself on first use."""
    spec = inspect.getattr_static(sys.modules.get(name), "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) else None


def is_being_imported(name: str) -> bool:
    return getattr(_spec_of(name), "_initializing", False)
