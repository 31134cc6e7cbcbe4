"""The collectives in which each rank gets a part: alltoall and reducescatter."""

from typing import Any

from shoal._collectives import handles
from shoal._collectives.framework import framework_of
from shoal._collectives.ops import Average, Reducing, Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._collectives.team import even_shares, team_of
from shoal.runtime.base.errors import UnsupportedOpError


def alltoall_async(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts `alltoall`. The result is always the pair."""
    framework = framework_of(tensor)
    handle = deal(tensor, splits, name, process_set, blocking=False)
    return handles.group([handle], lambda got: (got[0][0], framework.counts(got[0][1])))


def deal(
    tensor: Any, splits: Any, name: str | None, process_set: ProcessSet, blocking: bool
) -> Any:
    team = team_of(members_of(process_set))
    counts = read_splits(splits, _rows(tensor, "alltoall"), len(team.ranks))
    return team.alltoall(tensor, counts, name, blocking)


def reducescatter_async(
    tensor: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Starts `reducescatter` and returns a handle."""
    return int(
        scatter(tensor, name, Reducing(op, prescale_factor, postscale_factor), process_set, False)
    )


def scatter(
    tensor: Any, name: str | None, how: Reducing, process_set: ProcessSet, blocking: bool
) -> Any:
    if how.op not in (Average, Sum):
        raise UnsupportedOpError("reducescatter takes op=Average or op=Sum")
    team = team_of(members_of(process_set))
    counts = even_shares(_rows(tensor, "reducescatter"), len(team.ranks))
    return team.reducescatter(tensor, counts, how, name, blocking)


def read_splits(splits: Any, rows: int, members: int) -> list[int]:
    if splits is None:
        if rows % members:
            raise ValueError(f"{rows} rows do not divide among {members} ranks; give splits")
        return [rows // members] * members
    counts = splits.tolist() if hasattr(splits, "tolist") else splits
    is_list = isinstance(counts, list | tuple) and len(counts) == members
    if not is_list or not all(hasattr(each, "__index__") and each >= 0 for each in counts):
        raise ValueError(f"splits must be {members} whole numbers of zero or more, not {counts}")
    if sum(counts) > rows:
        raise ValueError(f"splits add up to {sum(counts)}, but the tensor has {rows} rows")
    return [int(each) for each in counts]


def _rows(tensor: Any, operation: str) -> int:
    framework_of(tensor)
    if getattr(tensor, "ndim", 1) == 0:
        raise ValueError(f"{operation} needs a tensor with at least one dimension")
    return len(tensor)
