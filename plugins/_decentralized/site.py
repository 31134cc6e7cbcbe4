"""A window's memory and mutexes in one generation, on this node and on others."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shoal._collectives import p2p, session
from shoal._collectives.framework import dtype_name
from shoal._collectives.objects import allgather_object
from shoal._collectives.p2p import CONCATENATE, MIX, Message, Operand, Round
from shoal._decentralized import homes, topology
from shoal.runtime import _core
from shoal.runtime._core import Lock
from shoal.runtime.base.errors import MismatchError, PeerLost
from shoal.runtime.p2p.window_service import Action, Request
from shoal.runtime.storage.mailbox import Allocation, Mailbox

# How often a wait for a mutex looks for faults and signals, in seconds.
_LOOK_INTERVAL = 0.05

_numbers = itertools.count(1)


class _Listing(NamedTuple):
    """What each rank tells the others about its side."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    mailbox: Allocation
    home: Allocation


class Site:
    """Every rank makes one together."""

    def __init__(self, name: str, operand: Operand, zero_init: bool) -> None:
        self.name = name
        self.queue, self.rank, self._size = session.queue, session.rank(), session.size()
        self.segment = self.queue.segment
        self.dtype, self.shape = dtype_name(operand.data), tuple(operand.data.shape)
        self.bytes = operand.data.nbytes
        self._graph = topology.of_ranks()
        self.sources, self.destinations = list(self._graph.sources), self._graph.destinations
        self._local_index, local_size = session.place_in_node()
        self.nearby = range(
            self.rank - self._local_index, self.rank - self._local_index + local_size
        )
        self._arena = session.arena()
        self._like = operand.framework.wrap(_core.Gathered(0, 0), operand.data)
        self.home = homes.settle(operand, self._arena)
        self._home_address = _core.address_of(self.home.memory)
        size = Mailbox.bytes_for(self._size, len(self.sources), self.bytes)
        allocation = self._arena.allocate(size, outlasts_generation=False)
        self.own = Mailbox(self._arena.map(allocation), self._size, self.dtype, self.bytes)
        self.buffers = {peer: self.own.buffer(index) for index, peer in enumerate(self.sources)}
        self._mailboxes = {self.rank: self.own}
        self._homes: dict[int, memoryview] = {}
        # Where each out-neighbour keeps this rank's buffer.
        self.indices = {peer: self._index_at(peer) for peer in self.destinations}
        # The thread that holds each mutex through `win_mutex`, by host and peer.
        self.holders: dict[tuple[int, int], int] = {}
        self._moved = operand if self.is_home(operand.data) else None
        self.publish(operand.data)
        if not zero_init:
            self.fill(operand.data)
        listing = _Listing(
            name, operand.alias or self.dtype, self.shape, allocation, self.home.allocation
        )
        self._listings = _agreed(allgather_object(listing, "win_create"))

    def is_home(self, data: Any) -> bool:
        return _core.address_of(data) == self._home_address

    def as_moved(self, tensor: Any) -> Operand | None:
        """Only for the window's own tensor, while it lies in the arena. That needs no checks."""
        moved = self._moved
        is_moved = moved and tensor is moved.tensor and tensor.data_ptr() == self._home_address
        return moved if is_moved else None

    @functools.cached_property
    def outlets(self) -> list[tuple[_core.Ledger, list[memoryview]]] | None:
        """Each out-neighbour's ledger, and this rank's buffer there. None if any is far away."""
        if not all(peer in self.nearby for peer in self.destinations):
            return None
        mailboxes = {peer: self.mailbox(peer) for peer in self.destinations}
        return [(box.ledger, [box.buffer(self.indices[peer])]) for peer, box in mailboxes.items()]

    def publish(self, data: Any) -> None:
        """Brings the copy that peers get up to date, if the tensor itself could not move."""
        if not self.is_home(data):
            self.own.write(self.home.memory, data, 1.0, adds=False)

    def fill(self, data: Any) -> None:
        for buffer in self.buffers.values():
            self.own.write(buffer, data, 1.0, adds=False)

    def clear(self, peer: int) -> None:
        np.frombuffer(self.buffers[peer], np.uint8).fill(0)

    def mailbox(self, host: int) -> Mailbox:
        if host not in self._mailboxes:
            memory = self._arena.map(self._listings[host].mailbox)
            self._mailboxes[host] = Mailbox(memory, self._size, self.dtype, self.bytes)
        return self._mailboxes[host]

    def tensor_of(self, host: int) -> memoryview:
        if host not in self._homes:
            allocation = self._listings[host].home
            memory = memoryview(self._arena.map(allocation))
            self._homes[host] = memory[allocation.start :][: self.bytes]
        return self._homes[host]

    def ask(
        self, host: int, action: Action, data: Any = b"", weight: float = 1.0, **details: Any
    ) -> int:
        """Starts a request to another node's daemon, and returns the queue's handle."""
        listing = self._listings[host]
        if action == "get":
            details["home"] = listing.home
        note = msgspec.msgpack.encode(
            Request(action, listing.mailbox, self.dtype, self.bytes, **details)
        )
        plain, weighted = {host: 1.0}, {host: weight}
        if action == "get":
            rounds = [Round([Message(data, plain, note)], weighted, MIX, self.buffers[host])]
        else:
            rounds = [Round([Message(data, weighted, note)], plain, CONCATENATE, bytearray())]
        kind, name = _core.Kind.WINDOW, f"{action} {next(_numbers)} of {self.name}"
        return int(p2p.submit(kind, self._like, rounds, "windows", name, queue=self.queue))

    @contextlib.contextmanager
    def locked(self, locks: Iterable[tuple[int, int, Lock]]) -> Iterator[None]:
        """Each is a host, the peer that it keeps the lock for, and which lock."""
        with contextlib.ExitStack() as undo:
            for host, peer, which in locks:
                if host in self.nearby:
                    ledger = self.mailbox(host).ledger
                    self._lock(ledger, peer, which)
                    undo.callback(ledger.unlock, peer, which)
                else:
                    self.queue.wait(self.ask(host, "lock"))
                    undo.callback(lambda host=host: self.queue.wait(self.ask(host, "unlock")))  # type: ignore[misc]
            yield

    def refuse_reentry(self, pairs: Iterable[tuple[int, int]]) -> None:
        if self.holders and threading.get_ident() in map(self.holders.get, pairs):
            raise RuntimeError(
                f"this thread holds a mutex of window {self.name!r} already; "
                "inside win_mutex, leave require_mutex off"
            )

    def require_alive(self) -> None:
        if self.segment.is_broken() or self.segment.has_left(self.rank):
            raise PeerLost(f"window {self.name!r} cannot be used: {self.segment.abort_reason()}")

    def _lock(self, ledger: _core.Ledger, peer: int, which: Lock) -> None:
        if ledger.lock(peer, which, self.rank, self.segment, _LOOK_INTERVAL):
            return
        identity, what = next(_numbers), f'a mutex of window "{self.name}"'
        try:
            while not ledger.lock(peer, which, self.rank, self.segment, _LOOK_INTERVAL):
                # The death that broke the generation may have been the holder's.
                if self.segment.is_broken() and ledger.lock(
                    peer, which, self.rank, self.segment, 0
                ):
                    return
                self.require_alive()
                holder = max(0, ledger.holder(peer, which))
                self.segment.notice_mutex_wait(self._local_index, identity, what, holder)
        finally:
            self.segment.notice_mutex_wait(self._local_index, 0, "", 0)

    def _index_at(self, host: int) -> int:
        return sum(a < self.rank and a != host for a in self._graph.graph.predecessors(host))


def _agreed(listings: list[_Listing]) -> list[_Listing]:
    for rank, listing in enumerate(listings):
        for field in ("name", "dtype", "shape"):
            if (first := getattr(listings[0], field)) != (theirs := getattr(listing, field)):
                raise MismatchError(
                    f"ranks disagree about win_create of {listings[0].name!r}: {field} is "
                    f"{first} on rank 0 but {theirs} on rank {rank}"
                )
    return listings
