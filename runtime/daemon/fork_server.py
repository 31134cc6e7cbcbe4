"""Imports modules once, and forks a worker for each request: `python -m … SOCKET MODULES WORDS`.

In place of MODULES it takes the path of a worker's import journal, and follows that.
It runs no tensor operation, CUDA or ZeroMQ, none of which survives a fork.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys

from shoal.runtime.base import import_journal
from shoal.runtime.daemon.warming import Warming

# Whoever preloads torch is about to pay for these too. An optimizer imports the first.
_COMPANIONS = {"torch": ("torch._dynamo", "shoal.torch")}
MAX_REQUEST_BYTES = 1 << 16
# A scheduler may send these to every process of the job.
_FOR_WORKERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_JOURNAL_PERIOD = 0.25


def warm_until_asked(daemon: socket.socket, warming: Warming) -> None:
    """The request stays unread, since warming may start this process again."""
    is_asked = False
    while not is_asked:
        is_asked = bool(select.select([daemon], [], [], _JOURNAL_PERIOD)[0])
        warming.catch_up()


def serve(daemon: socket.socket, warming: Warming | None) -> None:
    """Returns only in a new worker."""
    while True:
        if warming:
            warm_until_asked(daemon, warming)
        request, outputs, _, _ = socket.recv_fds(daemon, MAX_REQUEST_BYTES, 2)
        if not request:
            os._exit(0)
        # The collector would otherwise write to every object, and so copy the shared pages.
        gc.freeze()
        # Forking twice makes the worker an orphan, which the daemon adopts and so can wait for.
        if middle := os.fork():
            if os.waitpid(middle, 0)[1]:
                os._exit(1)  # The daemon then knows that the worker was not born.
            for descriptor in outputs:
                os.close(descriptor)
        elif os.fork():
            os._exit(0)
        else:
            break
    label, variables = json.loads(request)
    os.setpgid(0, 0)
    for number in _FOR_WORKERS:
        signal.signal(number, signal.SIG_DFL)
    daemon.send(json.dumps([label, os.getpid()]).encode())
    daemon.close()
    os.environ.update(variables)
    for stream, descriptor in enumerate(outputs, 1):
        os.dup2(descriptor, stream)
        os.close(descriptor)


def reseed() -> None:
    """Or every worker would draw the same numbers. Python's `random` sees to itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(descriptor: str, modules: str, target: str, *arguments: str) -> None:
    for number in _FOR_WORKERS:
        signal.signal(number, signal.SIG_IGN)
    is_script = target not in ("-m", "-c")
    sys.path.insert(0, os.path.dirname(os.path.realpath(target)) if is_script else os.getcwd())
    sys.argv = [target, *arguments[0 if is_script else 1 :]]
    gc.disable()  # It would find nothing, and slow the imports by an eighth.
    warming = Warming(modules) if os.path.isabs(modules) else None
    for module in () if warming else modules.split(","):
        for name in (module, *_COMPANIONS.get(module, ())):
            importlib.import_module(name)
    serve(socket.socket(fileno=int(descriptor)), warming)
    if warming:
        warming.close()
    gc.enable()
    reseed()
    import_journal.keep_if_asked(with_the_past=False)
    # A worker that restarts itself needs the command that it stands for.
    own_words = sys.orig_argv[: sys.orig_argv.index("shoal.runtime.daemon.fork_server") - 2]
    sys.orig_argv = [*own_words, target, *arguments]
    if is_script:
        runpy.run_path(target, run_name="__main__")
    elif target == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        exec(compile(arguments[0], "<string>", "exec"), {"__name__": "__main__"})


if __name__ == "__main__":
    main(*sys.argv[1:])
