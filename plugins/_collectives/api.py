"""The names that every plugin exports unchanged."""

from shoal._collectives.collectives import barrier
from shoal._collectives.handles import poll, synchronize, wait
from shoal._collectives.objects import allgather_object, broadcast_object
from shoal._collectives.ops import Adasum, Average, Max, Min, Product, Sum
from shoal._collectives.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from shoal._collectives.session import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    machine_rank,
    machine_size,
    rank,
    resume,
    shutdown,
    size,
    suspend,
)
from shoal._collectives.timeline import (
    start_timeline,
    stop_timeline,
    timeline_context,
    timeline_end_activity,
    timeline_start_activity,
)
from shoal._collectives.uneven import join
from shoal.runtime.base.errors import HorovodInternalError, MismatchError, PeerLost

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerLost",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "global_process_set",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "machine_rank",
    "machine_size",
    "poll",
    "rank",
    "remove_process_set",
    "resume",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "suspend",
    "synchronize",
    "timeline_context",
    "timeline_end_activity",
    "timeline_start_activity",
    "wait",
]
