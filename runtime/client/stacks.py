"""A worker's Python stacks, for its daemon."""

import faulthandler
import functools
import sys
import threading
import traceback

from shoal.runtime.base.machine import memory_file
from shoal.runtime.protocol.inspection import DUMP_SIGNAL

_MAIN_FRAMES, _OTHER_FRAMES = 40, 6
_MOST_THREADS = 16


def describe(with_other_threads: bool) -> str:
    """The main thread's, and on request those of all others but the caller."""
    frames, main = sys._current_frames(), threading.main_thread()
    text = ""
    for thread in threading.enumerate()[:_MOST_THREADS] if with_other_threads else [main]:
        if thread is not threading.current_thread() and (frame := frames.get(thread.ident or 0)):
            text += "" if thread is main else f"thread {thread.name}:\n"
            depth = _MAIN_FRAMES if thread is main else _OTHER_FRAMES
            text += "".join(traceback.format_stack(frame, depth))
    return text.encode(errors="replace").decode()


@functools.cache
def dump_file() -> int:
    """A descriptor to which DUMP_SIGNAL appends all stacks, even while the GIL is held."""
    descriptor = memory_file("shoal-stacks")
    faulthandler.register(DUMP_SIGNAL, descriptor)
    return descriptor
