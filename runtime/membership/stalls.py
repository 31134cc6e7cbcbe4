"""Finds collectives that have waited too long, from successive looks at the queue."""

from collections import defaultdict
from dataclasses import dataclass

from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.collectives import JOIN_BEGINS, Stall, allreduce_named
from shoal.runtime.protocol.control import Stalled
from shoal.runtime.protocol.stdio import Notice

_NAMES_SHOWN = 5
_GROUPS_SHOWN = 8
_LOOKS_PER_PERIOD = 10


@dataclass
class _Wait:
    since: float
    what: str = ""
    missing: tuple[int, ...] = ()


class StallWatch:
    def __init__(self, settings: Settings) -> None:
        self._warning = settings.stall_warning
        self._limit = settings.stall_limit
        self._waits: dict[int, _Wait] = {}
        self._quiet_until = 0.0
        periods = [period for period in (self._warning, self._limit) if period]
        # How often to call `observe`. None if both limits are off.
        self.interval = min(periods) / _LOOKS_PER_PERIOD if periods else None

    def observe(self, stalls: list[Stall], now: float) -> Notice | Stalled | None:
        earlier, self._waits = self._waits, {}
        for identity, _, what, missing in stalls:
            since = earlier[identity].since if identity in earlier else now
            self._waits[identity] = _Wait(since, what, tuple(missing))
        # A rank may wait in `join()` for as long as the others have work.
        if self._limit and self._describe(
            self._limit, now, excused := allreduce_named(JOIN_BEGINS)
        ):
            # The other side of a deadlock may have begun to wait a little later.
            description = self._describe(self._limit / 2, now, excused)
            return Stalled(f"stalled past the limit of {self._limit:g} s:\n{description}")
        if not self._warning or now < self._quiet_until:
            return None
        if description := self._describe(self._warning, now):
            self._quiet_until = now + self._warning
            return Notice(f"stall warning:\n{description}")
        return None

    def _describe(self, age: float, now: float, excused: str = "") -> str:
        groups = defaultdict(list)
        for wait in sorted(self._waits.values(), key=lambda wait: (wait.since, wait.what)):
            if now - wait.since >= age and wait.what != excused:
                groups[wait.missing].append(wait)
        lines = []
        for missing, waits in list(groups.items())[:_GROUPS_SHOWN]:
            names = ", ".join(wait.what for wait in waits[:_NAMES_SHOWN])
            if len(waits) > _NAMES_SHOWN:
                names += f" and {len(waits) - _NAMES_SHOWN} more"
            seconds = now - waits[0].since
            lines.append(f"  waited {seconds:.0f} s for {describe_ranks(missing)} in {names}")
        if len(groups) > _GROUPS_SHOWN:
            lines.append(f"  and for {len(groups) - _GROUPS_SHOWN} more sets of ranks")
        return "\n".join(lines)
