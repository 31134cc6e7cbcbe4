"""Gloo, through torch.distributed, for host tensors of any dtype that the core knows."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from shoal.runtime import _core
from shoal.runtime.engines.engine import Engine
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.engines.reductions import Job, Reductions
from shoal.runtime.engines.store import DaemonStore

# Waiting for a peer to connect cannot be cut short, so this is how long an abandoned thread lasts.
_CONNECT_TIMEOUT = timedelta(seconds=30)


class GlooEngine(Engine):
    """Each peer's data goes straight to it, as Gloo's own sends and receives, and the core's
    kernels do the arithmetic. So members combine in order, and 16-bit floats in float32.
    """

    def __init__(
        self, store: DaemonStore, rank: int, size: int, address: str, sockets: GlooSockets
    ) -> None:
        """Another thread may cut `sockets` meanwhile, which makes this raise."""
        super().__init__(rank, size)
        _stop_preempting()
        _core.contain_gloo_exceptions()
        self._store, self._address, self._sockets = store, address, sockets
        self._peers = [(rank + distance) % size for distance in range(1, size)]
        # Each has one connection to each peer.
        self._groups: list[Any] = []
        self._is_in_call = False
        try:
            self.widen(1)
        except BaseException:
            store.close()
            raise
        self.reductions = Reductions(self, sockets.round_trip)

    def allreduce(self, tensor: Tensor, op: int, openers: int = 0) -> None:
        data, dtype = _bytes(tensor), str(tensor.dtype).removeprefix("torch.")
        self.reductions.add(Job(data, data, functools.partial(_core.combine, dtype, op), openers))
        with self._in_call():
            while not self.reductions.is_idle():
                self.reductions.advance()

    def allgather(self, tensor: Tensor) -> None:
        shares = dict(enumerate(_bytes(tensor).view(self.size, -1)))
        with self._in_call():
            self.wait(self.post(dict.fromkeys(shares, shares[self.rank]), shares, 0, 0))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        """The members that have it double with each round. Gloo's own could not be aborted."""
        data, size, place = _bytes(tensor), self.size, (self.rank - root) % self.size
        spans = [1 << power for power in range(size.bit_length())]
        earlier = [(self.rank - spans[place.bit_length() - 1]) % size] if place else []
        later = [(self.rank + span) % size for span in spans if place < span < size - place]
        with self._in_call():
            self.wait(self.post({}, dict.fromkeys(earlier, data), 0, 0))
            self.wait(self.post(dict.fromkeys(later, data), {}, 0, 0))

    def close(self) -> None:
        del self.reductions
        self._groups.clear()
        self._store.close()

    def abort(self) -> None:
        self._sockets.cut()
        # Otherwise peers may still need what this member has sent last.
        if self._is_in_call:
            self._sockets.sever()

    def post(
        self, send: Mapping[int, Tensor], receive: Mapping[int, Tensor], tag: int, connection: int
    ) -> list[Any]:
        # Receives come first. Gloo sends only after the peer's "ready", which must not be queued
        # behind this side's data if both directions are to flow at once.
        group = self._groups[connection]
        return [
            start([tensors[peer]], peer, tag)
            for start, tensors in ((group.recv, receive), (group.send, send))
            for peer in self._peers
            if peer in tensors and tensors[peer].nbytes
        ]

    def wait(self, works: list[Any]) -> None:
        self._sockets.wait(works)

    def longest(self, seconds: float) -> float:
        self.allgather(
            times := torch.full((self.size,), seconds, dtype=torch.float64, device="cpu")
        )
        return float(times.max())

    def widen(self, connections: int) -> None:
        while len(self._groups) < connections:
            self._groups.append(self._connect(PrefixStore(str(len(self._groups)), self._store)))

    @contextlib.contextmanager
    def _in_call(self) -> Iterator[None]:
        """One that has failed stays under way, since Gloo may still hold its tensors."""
        self._is_in_call = True
        self.wait([])  # It raises if an abort has come too early to see the flag.
        yield
        self._is_in_call = False

    def _connect(self, store: Any) -> Any:
        sockets, members = self._sockets, range(self.size)
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = _CONNECT_TIMEOUT
        options._threads = 1
        with sockets.noting_listener():
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._address)]
        # This also waits for slow members, in a way that an abort can end.
        store.set(f"listener/{self.rank}", sockets.listeners[-1])
        sockets.note_peers(store.get(f"listener/{member}") for member in members)
        group = dist.ProcessGroupGloo(store, self.rank, self.size, options)
        store.set(f"ends/{self.rank}", sockets.adopt())
        sockets.note_ends([store.get(f"ends/{member}") for member in members])
        return group


def _stop_preempting() -> None:
    """This thread, and those that it starts, then leave the processor to whoever wakes them.

    Gloo's thread spins for a connection's lock. If it has displaced the holder, that lasts a whole
    time slice.
    """
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
