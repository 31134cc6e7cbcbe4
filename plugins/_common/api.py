"""The names that every plugin exports unchanged."""

from shoal._common.collectives import barrier, poll, synchronize, wait
from shoal._common.joining import init
from shoal._common.objects import allgather_object, broadcast_object
from shoal._common.ops import Average, Max, Min, Product, Sum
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
from shoal._common.timeline import timeline_context, timeline_end_activity, timeline_start_activity
from shoal.runtime.errors import HorovodInternalError, MismatchError, PeerLost

__all__ = [
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "PeerLost",
    "Product",
    "Sum",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "machine_rank",
    "machine_size",
    "poll",
    "rank",
    "resume",
    "shutdown",
    "size",
    "suspend",
    "synchronize",
    "timeline_context",
    "timeline_end_activity",
    "timeline_start_activity",
    "wait",
]
