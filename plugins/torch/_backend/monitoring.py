"""A barrier that names the ranks that do not come.

Each rank reports to rank 0, which answers all with the list of those that it missed. So a rank that
comes too late fails too, and the next barrier pairs up again. The errors begin with Gloo's words,
which scripts search for.
"""

import time
from datetime import timedelta

import torch

from shoal._collectives import handles
from shoal._collectives.team import Team
from shoal.torch._backend.work import TimedOut, deadline_after


def call_roll(team: Team, timeout: timedelta, names_all: bool) -> None:
    """For rank 0."""
    deadline, others = time.monotonic() + timeout.total_seconds(), team.ranks[1:]
    reports = team.exchange({}, {rank: torch.zeros(1, device="cpu") for rank in others})
    are_missing = [False] + [not _settle(each, deadline) for each in reports]
    answers = team.exchange(dict.fromkeys(others, torch.tensor(are_missing, device="cpu")), {})
    for answer, is_missing in zip(answers, are_missing[1:], strict=True):
        if not is_missing:
            handles.wait(answer)
    if any(are_missing):
        waited = f"in {timeout.total_seconds() * 1000:.0f} ms"
        raise TimedOut(
            f"Rank 0 timed out in monitoredBarrier: {_blame(are_missing, names_all)} {waited}"
        )


def answer_roll(team: Team, limit: timedelta | None) -> None:
    """For the others. Rank 0's time counts from its own arrival, so they wait for the group's."""
    first, verdict = team.ranks[0], torch.zeros(len(team.ranks), dtype=torch.bool, device="cpu")
    exchange = handles.group(team.exchange({first: torch.zeros(1, device="cpu")}, {first: verdict}))
    if not _settle(exchange, deadline_after(limit)):
        problem = f"it has not answered within the group's timeout of {limit}"
    elif verdict.any():
        problem = _blame(verdict.tolist(), names_all=True)
    else:
        return
    raise TimedOut(
        f"Rank {team.index} successfully reached monitoredBarrier, but received errors while "
        f"waiting for send/recv from rank 0: {problem}"
    )


def _settle(handle: int, deadline: float | None) -> bool:
    if has_finished := deadline is None or handles.finishes_by(handle, deadline):
        handles.wait(handle)
    return has_finished


def _blame(are_missing: list[bool], names_all: bool) -> str:
    missing = [str(rank) for rank, is_missing in enumerate(are_missing) if is_missing]
    who = f"Ranks {', '.join(missing)}" if names_all else f"Rank {missing[0]}"
    return f"{who} failed to pass monitoredBarrier"
