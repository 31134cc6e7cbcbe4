"""Threads that do not keep the process from ending."""

import threading
from collections.abc import Callable


def start_thread(function: Callable[[], object]) -> threading.Thread:
    (thread := threading.Thread(target=function, daemon=True)).start()
    return thread
