"""Looks for hangs for as long as a job runs, and shows where the ranks are."""

import asyncio
import textwrap
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from shoal.launcher.watch.observatory import Observatory
from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.membership.health import Finding, HangWatch
from shoal.runtime.protocol.stdio import Notice


async def find_hangs(
    observatory: Observatory,
    timeout: float,
    announce: Callable[[Notice], None],
    is_regrouping: Callable[[], bool] | None = None,
) -> AsyncIterator[Finding]:
    """Yields what it has announced. Only a job that can replace ranks has `is_regrouping`."""
    watch = HangWatch(timeout, can_replace=is_regrouping is not None)
    while timeout:
        await asyncio.sleep(watch.interval)
        nodes = await observatory.look_at_all()
        finding = watch.observe(nodes, time.monotonic(), bool(is_regrouping and is_regrouping()))
        if finding:
            stacks = await observatory.stacks(finding.shown, is_thorough=True)
            announce(Notice(finding.text + _describe(stacks)))
            yield finding


def _describe(stacks: dict[int, str | None]) -> str:
    ranks = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        ranks[stack].append(rank)
    return "".join(
        f"\nthe stacks of {describe_ranks(those)}:\n{textwrap.indent(stack.rstrip(), '  ')}"
        if stack
        else f"\nno stack from {describe_ranks(those)}: stopped by a signal, or stuck in the kernel"
        for stack, those in ranks.items()
    )
