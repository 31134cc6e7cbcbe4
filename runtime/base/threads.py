"""Threads that do not keep the process from ending."""

import threading
from collections.abc import Callable


def start_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
