"""Makes sure that nothing a job started outlives it."""

import contextlib
import ctypes
import os
import sys
import time
from collections.abc import Iterator

import psutil

_PR_SET_CHILD_SUBREAPER = 36
# Time for leftovers to tidy up. Python's resource tracker needs it to unlink shared memory.
_TERMINATE_WAIT = 1.0
_KILL_WAIT = 10.0


def adopt_orphans() -> None:
    """From now on a descendant stays ours, even if it starts a session and its parent dies."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def reap() -> Iterator[tuple[int, int]]:
    """Yields the id and status of each child that has ended. A negative status is a signal."""
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def end_all(spared: int | None = None) -> None:
    """Returns once this process has no other descendants."""
    started = time.monotonic()
    warned: set[psutil.Process] = set()
    while remaining := [each for each in _remaining() if each.pid != spared]:
        waited = time.monotonic() - started
        if waited > _TERMINATE_WAIT + _KILL_WAIT:
            print(f"cannot kill processes {[each.pid for each in remaining]}", file=sys.stderr)
            return
        for process in remaining:
            with contextlib.suppress(psutil.Error):
                if waited > _TERMINATE_WAIT:
                    process.kill()
                elif process not in warned:
                    warned.add(process)
                    process.terminate()
        time.sleep(0.01)


def _remaining() -> list[psutil.Process]:
    for _ in reap():
        pass
    return psutil.Process().children(recursive=True)
