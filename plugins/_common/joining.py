"""`init()`, which joins the job and sets up what its arguments ask for."""

import os

from shoal._common import session, timeline
from shoal._gossip import topology
from shoal.runtime.control.messages import RANK_VARIABLE


def init(topology_fn: topology.Recipe | None = None, is_weighted: bool = False) -> None:
    """Joins the job, and waits until every rank has. Calling it again only resets the topology.

    That is `topology_fn(size)`, by default the exponential graph. In a process that no launcher
    started, the job is that process alone. A worker that starts when elastic training is under way
    joins only in `elastic.run`, and is the last rank until then.
    """
    if topology_fn is not None and not callable(topology_fn):
        raise TypeError(f"topology_fn must be a function, not {type(topology_fn).__name__}")
    session.init()
    # In an elastic job, the rank that it started with.
    timeline.start(session.settings().timeline, int(os.environ.get(RANK_VARIABLE, session.rank())))
    topology.reset(topology_fn, is_weighted)
