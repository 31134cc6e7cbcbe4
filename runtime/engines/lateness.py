"""Notices a plan that does not finish on the GPU. The queue took it for done once it was queued."""

import sys
from collections.abc import Callable

from shoal.runtime.base.settings import Settings
from shoal.runtime.engines.ledger import Entry

# Seconds after which a GPU that has not reached a plan is shown to the daemon as holding it up.
_NOTICEABLE = 1.0


class LatenessWatch:
    """If this rank's GPU has not got to the plan, the rank is to blame, and the coordinator treats
    that as any other hang. If it has, it waits for another GPU or the network, and cannot tell.
    """

    def __init__(self, settings: Settings, blame_self: Callable[[int, str], None]) -> None:
        """`blame_self` gets a plan's number and description, or 0 when that is over."""
        self._blame_self, self._warning = blame_self, settings.stall_warning
        # Long enough for the coordinator to find a rank to blame first.
        limits = (settings.stall_limit, 2 * settings.hang_timeout)
        self._limit = min(filter(None, limits), default=float("inf"))
        self._blamed = self._warnings = 0
        self._stage: tuple[int, bool] | None = None
        self._since = 0.0

    def observe(self, oldest: Entry | None, now: float) -> float:
        """Returns for how long it has waited for others. Raises TimeoutError at the limit."""
        has_started = oldest is not None and oldest.start.query()
        is_late = oldest and not has_started and now - oldest.opened_at >= _NOTICEABLE
        if (blamed := oldest.number if oldest and is_late else 0) != self._blamed:
            self._blamed = blamed
            self._blame_self(blamed, f"{oldest.what}, for the GPU" if oldest and blamed else "")
        if not oldest:
            return 0.0
        if (stage := (oldest.number, has_started)) != self._stage:
            self._stage, self._since, self._warnings = stage, now, 0
        waited, cause = now - self._since, "other ranks" if has_started else "this rank's GPU"
        text = f"NCCL has waited {waited:.0f} s for {cause} in {oldest.what}"
        if waited >= self._limit:
            raise TimeoutError(text)
        if self._warning and waited >= self._warning * (self._warnings + 1):
            self._warnings += 1
            print(f"shoal: stall warning: {text}", file=sys.stderr)
        return waited if has_started else 0.0
