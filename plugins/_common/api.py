"""The names that every plugin exports unchanged."""

from shoal._common.collectives import barrier
from shoal._common.handles import poll, synchronize, wait
from shoal._common.joining import init
from shoal._common.objects import allgather_object, broadcast_object
from shoal._common.ops import Adasum, Average, Max, Min, Product, Sum
from shoal._common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from shoal._common.session import (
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
from shoal._common.timeline import (
    start_timeline,
    stop_timeline,
    timeline_context,
    timeline_end_activity,
    timeline_start_activity,
)
from shoal._common.uneven import join
from shoal.runtime.errors import HorovodInternalError, MismatchError, PeerLost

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
    "init",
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
