"""Starts the script again in this process, for a state that cannot follow a resize.

A DeviceMesh, and a model that FSDP has sharded over it, are made for one set of ranks.
"""

import multiprocessing
import os
import sys
from typing import NoReturn

from shoal._collectives import session
from shoal.runtime.protocol.commits import Newest
from shoal.runtime.protocol.requests import ELASTIC_VARIABLE
from shoal.runtime.protocol.stdio import Notice

# The script may change its folder later.
_FIRST_FOLDER = os.getcwd()


def is_wanted_again() -> bool:
    """A worker on a node that is leaving need not start again only to be dismissed."""
    return not session.commits().ask(Newest())[0].is_leaving


def restart() -> NoReturn:
    if session.rank() == 0:
        session.commits().tell(Notice("the script starts again, to shard its model anew"))
    for child in multiprocessing.active_children():
        child.terminate()
        child.join(1)
    session.shutdown()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os.chdir(_FIRST_FOLDER)
    # No longer late, so that `init()` waits for the others, and the script learns the true size.
    os.execve(sys.executable, sys.orig_argv, os.environ | {ELASTIC_VARIABLE: "1"})
