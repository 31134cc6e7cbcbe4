"""Makes a fork server import the libraries that a worker has noted in its journal.

A forked worker must not differ from a new one. So a module is left to the workers if its import
reads a variable that they see differently, starts a thread, leaves a file, socket or GPU open,
fails, or takes in one of the script's own modules. An import cannot be undone, so the server then
starts again without that module.
"""

import contextlib
import importlib
import json
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from shoal.runtime.base import import_journal

_PER_WORKER = re.compile(
    r"(SHOAL_|HOROVOD_)?(LOCAL_|CROSS_|GROUP_|ROLE_)?(RANK|SIZE|WORLD_SIZE)"
    r"|MASTER_(ADDR|PORT)|TORCHELASTIC_RESTART_COUNT|(GLOO|NCCL)_SOCKET_IFNAME"
)
# What torch's and NumPy's native libraries may read as they load, which Python cannot see.
_NATIVE = re.compile(r"(G?OMP|MKL|OPENBLAS|(PY)?TORCH|ATEN|ONEDNN|DNNL|GLOG)_|KMP_(AFF|BLOCK)")
# After so many, the server imports nothing past the next module that it must leave out.
_MOST_STARTS = 4
# How the server remembers them from one start to the next.
_LEFT_OUT = "SHOAL_LEFT_OUT"


def is_per_worker(variable: str) -> bool:
    """Whether it may differ from worker to worker, or from attempt to attempt."""
    return bool(_PER_WORKER.fullmatch(variable))


class Warming:
    def __init__(self, journal: str) -> None:
        self._journal = open(journal, "rb")  # noqa: SIM115
        self._unread = b""
        self._left_out: list[list[str]] = json.loads(os.environ.pop(_LEFT_OUT, "[]"))
        self._first_environment = dict(os.environ)
        self._theirs = self._first_environment
        self._own: set[str] = set()
        self._barred: set[str] = set()
        self._has_stopped = False

    def catch_up(self) -> None:
        *lines, self._unread = (self._unread + self._journal.read()).split(b"\n")
        entries = list(map(json.loads, lines))
        self._own.update(name for kind, name in entries if kind == "own")
        for kind, value in entries:
            if kind == "environment":
                self._theirs = value
            elif kind == "installed" and value not in sys.modules and self._is_wanted(value):
                self._import(value)

    def close(self) -> None:
        self._journal.close()

    def _is_wanted(self, name: str) -> bool:
        if "torch" not in sys.modules and any(map(_NATIVE.match, self._differences())):
            self._has_stopped = True
        if len(self._left_out) > _MOST_STARTS and name in self._left_out[-1]:
            self._has_stopped = True
        # The rest of its package is likely to import it, and each try costs a start.
        if any(name in names for names in self._left_out):
            self._barred.add(_package(name))
        return not (self._has_stopped or _package(name) in self._barred)

    def _differences(self) -> set[str]:
        """Between the worker's variables and ours, which both scripts and libraries set."""
        names = {name for name, _ in self._theirs.items() ^ dict(os.environ).items()}
        return names - {"SHOAL_ELASTIC"}

    def _import(self, name: str) -> None:
        differences, descriptors = self._differences(), _descriptors()
        readers: dict[str, list[str]] = {}

        def note(variable: str, is_in_passing: bool) -> None:
            if is_per_worker(variable) and not is_in_passing:
                self._start_again_without(
                    [name, *_importers()]
                )  # It may be about to wait for peers.
            if variable in differences:
                # Whoever goes through all variables is copying them, or looks for its own prefix.
                importers = [name, *_importers()]
                prefixes = tuple(f"{_package(each).upper()}_" for each in importers)
                if not is_in_passing or variable.startswith(prefixes):
                    readers.setdefault(variable, []).extend(importers)

        try:
            with _watching_variables(note, differences):
                importlib.import_module(name)
        except BaseException:
            self._start_again_without([name])
        if misread := self._differences() & readers.keys():
            self._start_again_without(each for variable in misread for each in readers[variable])
        has_own = any(sys.modules.get(each) is not None for each in self._own)
        if has_own or threading.active_count() > 1 or _descriptors() - descriptors:
            self._start_again_without([name])

    def _start_again_without(self, modules: Iterable[str]) -> NoReturn:
        left_out = json.dumps([*self._left_out, sorted(set(modules))])
        os.execve(sys.executable, sys.orig_argv, self._first_environment | {_LEFT_OUT: left_out})


@contextlib.contextmanager
def _watching_variables(note: Callable[[str, bool], None], absent: set[str]) -> Iterator[None]:
    """Notes each variable that is read, and whether in a pass over all, which misses `absent`."""
    kind: Any = type(os.environ)
    look_up, go_through, ahead = kind.__getitem__, kind.__iter__, deque[object]()

    def noting_look_up(variables: object, key: str | bytes) -> object:
        if is_in_passing := bool(ahead) and ahead[0] == key:
            ahead.popleft()
        else:
            ahead.clear()
        note(os.fsdecode(key), is_in_passing)
        return look_up(variables, key)

    def noting_go_through(variables: object) -> Iterator[object]:
        ahead.clear()
        ahead.extend(go_through(variables))
        for variable in absent:
            note(variable, True)
        return iter(list(ahead))

    kind.__getitem__, kind.__iter__ = noting_look_up, noting_go_through
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = look_up, go_through


def _package(module: str) -> str:
    return module.partition(".")[0]


def _importers() -> list[str]:
    return list(filter(import_journal.is_being_imported, list(sys.modules)))


def _descriptors() -> set[str]:
    return set(os.listdir("/proc/self/fd"))
