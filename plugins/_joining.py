"""`init()`, which joins the job and sets up what its arguments ask for."""

from typing import Any

from shoal._collectives import session, timeline
from shoal._collectives.process_sets import add_process_set, read_ranks
from shoal._decentralized import topology


def init(
    comm: Any = None,
    process_sets: Any = None,
    *,
    topology_fn: topology.Recipe | None = None,
    is_weighted: bool = False,
) -> None:
    """Joins the job, and waits until every rank has. Calling it again only resets the topology.

    That is `topology_fn(size)`, by default the exponential graph. BlueFog's two arguments may also
    come first, in place of Horovod's. `comm` must stand for all ranks.

    In a process that no launcher started, the job is that process alone. A worker that starts when
    elastic training is under way joins only in `elastic.run`, and is the last rank until then.
    """
    if callable(comm):
        comm, topology_fn = None, comm
    if isinstance(process_sets, bool):
        process_sets, is_weighted = None, process_sets
    if topology_fn is not None and not callable(topology_fn):
        raise TypeError(f"topology_fn must be a function, not {type(topology_fn).__name__}")
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
    session.init()
    timeline.start_as_set()
    topology.reset(topology_fn, is_weighted)
    if comm is not None and (ranks := read_ranks(comm)) != list(range(session.size())):
        raise ValueError(f"comm has only the ranks {ranks}; make a ProcessSet of them instead")
    for each in () if isinstance(process_sets, str) else process_sets or ():
        if getattr(each, "process_set_id", None) is None:
            add_process_set(each)
