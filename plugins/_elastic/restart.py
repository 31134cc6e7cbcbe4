"""Lays device meshes out for a new generation, or failing that starts the script again.

All ranks decide together. A script's first lines may hold collectives, so none can start alone.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from shoal._collectives import session
from shoal._elastic import arrays
from shoal._elastic.packing import Packed
from shoal._elastic.resume import Plan, Standing
from shoal._elastic.values import Values
from shoal.runtime.protocol.requests import ELASTIC_VARIABLE
from shoal.runtime.protocol.stdio import Notice

# The script may change its folder later.
_FIRST_FOLDER = os.getcwd()


class Resharder:
    def __init__(self) -> None:
        self._renew: Callable[[Packed], str] | None = None

    def survey(self, values: Values) -> None:
        self._renew = arrays.current().find_meshes(values.pack)

    def lay_out(self, values: Values, own: Standing, has_stock_methods: bool) -> Standing:
        """Call it in a new generation. The shards are blank until a commit is loaded."""
        if not self._renew and values.is_bound_to_ranks():  # The training function made them.
            self.survey(values)
        if not self._renew:
            return own
        packed = values.pack()
        if packed.meshes and not (has_stock_methods and values.are_all_packed()):
            return own._replace(mesh_obstacle="the state has its own way to save or restore")
        return own._replace(mesh_obstacle=self._renew(packed), is_blank=bool(packed.meshes))


def restart_if_needed(plan: Plan, standings: Sequence[Standing]) -> None:
    if obstacle := next(filter(None, (each.mesh_obstacle for each in standings)), ""):
        _restart(obstacle)
    if any(each.is_blank and rank not in plan.loading for rank, each in enumerate(standings)):
        _restart("no commit has the shards to go on from")


def _restart(reason: str) -> NoReturn:
    if session.rank() == 0:
        session.commits().tell(Notice(f"the script starts again, since {reason}"))
    for child in multiprocessing.active_children():
        child.terminate()
        child.join(1)
    session.shutdown()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os.chdir(_FIRST_FOLDER)
    # No longer late, so that `init()` waits for the others, and the script learns the true size.
    os.execve(sys.executable, sys.orig_argv, os.environ | {ELASTIC_VARIABLE: "1"})
