"""Tells a peer that is slow from one that this node cannot reach."""

import asyncio
import contextlib
from collections.abc import Callable

from shoal.runtime.elastic.messages import Seat

_RETRY_SECONDS = 0.2


class PeerWatch:
    """Tries the peers only while something waits for them, so a healthy job pays nothing.

    `on_unexplained` gets a failure of the network after which every peer could be reached.
    """

    def __init__(self, on_unexplained: Callable[[str], None]) -> None:
        self._on_unexplained = on_unexplained
        self._peers: list[Seat] = []
        self._is_hub = False
        self._last_wait: tuple[int, bytes] | None = None
        self._checking: asyncio.Task[None] | None = None
        self.unreachable: list[int] = []

    def begin(self, seats: list[Seat], own: int) -> None:
        self._peers, self._is_hub = seats[:own] + seats[own + 1 :], own == 0

    def observe(self, wait: tuple[int, bytes] | None, timeout: float) -> None:
        """Call this on each heartbeat, with the bridge's signature."""
        if wait and wait == self._last_wait:
            needs_all = self._is_hub or wait[0] % 2
            self._start(self._peers if needs_all else self._peers[:1], timeout, None)
        self._last_wait = wait

    def explain(self, failure: str, timeout: float) -> None:
        self._start(self._peers, timeout, failure)

    def _start(self, peers: list[Seat], timeout: float, failure: str | None) -> None:
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check(peers, timeout, failure))

    async def _check(self, peers: list[Seat], timeout: float, failure: str | None) -> None:
        answers = await asyncio.gather(*(_answers(peer, timeout) for peer in peers))
        self.unreachable = [peer.node for peer, ok in zip(peers, answers, strict=True) if not ok]
        if failure and not self.unreachable:
            self._on_unexplained(failure)
            return
        await asyncio.sleep(timeout / 2)
        self.unreachable = []


async def _answers(peer: Seat, timeout: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                try:
                    _, writer = await asyncio.open_connection(peer.address, peer.beacon_port)
                except OSError:
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    writer.close()
                    return True
    return False
