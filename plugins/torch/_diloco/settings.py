"""What all ranks must agree on. Making it checks it."""

import math
from dataclasses import dataclass

from shoal._collectives.codecs import Codec
from shoal.torch._optimizers.arguments import checked_passes


@dataclass(frozen=True)
class Settings:
    sync_every: int
    fragments: int
    delay: int | None
    outer_lr: float
    outer_momentum: float
    codec: Codec

    def __post_init__(self) -> None:
        period, delay = checked_passes(self.sync_every, "sync_every"), self.delay
        if checked_passes(self.fragments, "fragments") > period:
            raise ValueError(
                f"{self.fragments} fragments cannot each have a turn in {period} steps"
            )
        if delay is not None and not (isinstance(delay, int) and 0 <= delay <= period):
            raise ValueError(f"delay must be None, or 0 to sync_every steps, not {delay!r}")
        if not (isinstance(self.outer_lr, int | float) and 0 < self.outer_lr < math.inf):
            raise ValueError(f"outer_lr must be above zero, not {self.outer_lr!r}")
        if not (isinstance(self.outer_momentum, int | float) and 0 <= self.outer_momentum < 1):
            raise ValueError(
                f"outer_momentum must be from 0 to below 1, not {self.outer_momentum!r}"
            )

    def has_turn(self, fragment: int, step: int) -> bool:
        """Whether that fragment is sent when so many steps are done."""
        return (step - (fragment + 1) * self.sync_every // self.fragments) % self.sync_every == 0
