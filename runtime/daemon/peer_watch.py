"""Tells a peer that is slow from one that this node cannot reach."""

import asyncio
import contextlib
from collections.abc import Callable

from shoal.runtime import _core
from shoal.runtime.base.failures import in_background
from shoal.runtime.protocol.elastic import Seat

_RETRY_SECONDS = 0.2
# TCP's own pauses grow, and would miss a network that is back just in time.
_ATTEMPT_SECONDS = 1.5


class PeerWatch:
    """Tries the peers only while something waits for them, so a healthy job pays nothing.

    `on_unexplained` gets a failure of the network after which every peer could be reached.
    """

    def __init__(
        self, on_unexplained: Callable[[str], None], on_answer: Callable[[], None]
    ) -> None:
        self._on_unexplained, self._on_answer = on_unexplained, on_answer
        self._peers: list[Seat] = []
        self._neighbours: list[Seat] = []
        self._last_wait: tuple[int, bytes] | None = None
        self._checking: asyncio.Task[None] | None = None
        # The nodes that do not answer at their address, each with the spare ones at which it does.
        self.unreachable: dict[int, list[str]] = {}
        # Whether a second generation has failed while the same peers were being tried.
        self.is_futile = False
        self._has_outlasted_generation = False

    def begin(self, seats: list[Seat], own: int) -> None:
        earlier, (parent, children) = _addresses(self._peers), _core.place_in_tree(own, len(seats))
        self._neighbours = [seats[each] for each in (parent, *children) if each >= 0]
        self._peers = seats[:own] + seats[own + 1 :]
        if self._checking and (self.unreachable or earlier != _addresses(self._peers)):
            self._checking.cancel()
            self._checking, self.unreachable, self.is_futile = None, {}, False
        self._has_outlasted_generation = bool(self._checking and not self._checking.done())

    def observe(self, wait: tuple[int, bytes] | None, timeout: float) -> None:
        """Call this on each heartbeat, with the bridge's signature."""
        if wait and wait == self._last_wait:
            self._start(self._peers if wait[0] % 2 else self._neighbours, timeout, None)
        self._last_wait = wait

    def explain(self, failure: str, timeout: float) -> None:
        self.is_futile = self._has_outlasted_generation
        self._start(self._peers, timeout, failure)

    def _start(self, peers: list[Seat], timeout: float, failure: str | None) -> None:
        if self._checking is None or self._checking.done():
            self._checking = in_background(self._check(peers, timeout, failure))

    async def _check(self, peers: list[Seat], timeout: float, failure: str | None) -> None:
        answers = await asyncio.gather(*(_answering(peer, timeout) for peer in peers))
        self.unreachable = {
            peer.node: addresses
            for peer, addresses in zip(peers, answers, strict=True)
            if peer.address not in addresses
        }
        self.is_futile = self._has_outlasted_generation = False
        self._on_answer()
        if self.unreachable:
            await asyncio.sleep(timeout / 2)
            self.unreachable = {}
        elif failure:
            self._on_unexplained(failure)


def _addresses(peers: list[Seat]) -> dict[int, str]:
    return {peer.node: peer.address for peer in peers}


async def _answering(peer: Seat, timeout: float) -> list[str]:
    """Its address, or if that gives no answer in time, the spare ones that do."""
    deadline = asyncio.get_running_loop().time() + timeout
    while not await _answers(peer.address, peer.beacon_port):
        if asyncio.get_running_loop().time() >= deadline:
            found = await asyncio.gather(*(_answers(a, peer.beacon_port) for a in peer.spares))
            return [address for address, answers in zip(peer.spares, found, strict=True) if answers]
        await asyncio.sleep(_RETRY_SECONDS)
    return [peer.address]


async def _answers(address: str, port: int) -> bool:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_ATTEMPT_SECONDS):
            _, writer = await asyncio.open_connection(address, port)
        writer.close()
        return True
    return False
