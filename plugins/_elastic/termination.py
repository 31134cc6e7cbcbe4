"""Turns SIGTERM into a wish to commit at the next step and then exit."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from shoal._collectives import session
from shoal.runtime.base.threads import start_thread
from shoal.runtime.protocol.commits import Hurry

is_requested = False
_is_deferring = False


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A handler of the script's own still runs."""
    global _is_deferring
    earlier = signal.getsignal(signal.SIGTERM)
    if earlier is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        global is_requested
        is_requested = True
        session.note_urgency()
        if callable(earlier):
            earlier(number, frame)

    signal.signal(signal.SIGTERM, note)
    _is_deferring = True
    try:
        yield
    finally:
        _is_deferring = False
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, earlier)


def hurry_snapshots() -> None:
    """Under `launch`, the daemon sees to that."""
    if is_requested and not session.is_elastic():
        session.commits().ask(Hurry())


def _shield_child() -> None:
    """Slurm signals every process, and the last step needs the loader's. So only its parent's
    SIGTERM counts for a forked child, as long as that parent lives.
    """
    global _is_deferring
    if not _is_deferring:
        return
    _is_deferring, parent = False, os.getppid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def pass_on() -> None:
        while True:
            if signal.sigwaitinfo([signal.SIGTERM]).si_pid == parent or os.getppid() != parent:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                signal.raise_signal(signal.SIGTERM)
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    start_thread(pass_on)


os.register_at_fork(after_in_child=_shield_child)
