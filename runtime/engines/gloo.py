"""Gloo, through torch.distributed, for host tensors of any dtype that the core knows."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.runtime import _core
from shoal.runtime.engines.engine import Engine
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.engines.store import DaemonStore

# Shoal has its own stall warning and limit, and a peer's death is noticed without a timeout.
FOREVER = timedelta(days=7).total_seconds()
# Waiting for a peer to connect cannot be cut short, so this is how long an abandoned thread lasts.
_CONNECT_TIMEOUT = timedelta(seconds=30)


class GlooEngine(Engine):
    """Each peer's data goes straight to it, as Gloo's own sends and receives, and the core's
    kernels do the arithmetic. So members combine in order, and 16-bit floats in float32.
    """

    def __init__(
        self,
        store: DaemonStore,
        rank: int,
        size: int,
        address: str,
        sockets: GlooSockets,
        timeout: float = FOREVER,
    ) -> None:
        """Another thread may cut `sockets` meanwhile, which makes this raise.

        Only the `timeout` frees a thread whose connection broke in the middle of a message.
        """
        super().__init__(rank, size)
        _stop_preempting()
        self._store = store
        self._sockets = sockets
        self._timeout = timedelta(seconds=min(timeout, FOREVER))
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = _CONNECT_TIMEOUT
        options._threads = 1
        try:
            with sockets.noting_listener():
                options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
            # This also waits for slow members, in a way that an abort can end.
            store.set(f"listener/{rank}", sockets.listener)
            sockets.note_peers(store.get(f"listener/{member}") for member in range(size))
            self._group = dist.ProcessGroupGloo(store, rank, size, options)
            store.set(f"ends/{rank}", sockets.adopt())
            sockets.note_ends([store.get(f"ends/{member}") for member in range(size)])
        except BaseException:
            store.close()
            raise
        self._peers = [(rank + distance) % size for distance in range(1, size)]
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def allreduce(self, tensor: Tensor, op: int) -> None:
        shares = [_bytes(share) for share in tensor.tensor_split(self.size)]
        own = shares[self.rank]
        if len(self._scratch) < self.size * len(own):
            self._scratch = self._scratch.new_empty(self.size * len(own))
        inputs = list(self._scratch[: self.size * len(own)].view(self.size, len(own)))
        inputs[self.rank] = own
        self._exchange(send=shares, receive=inputs)
        _core.combine(str(tensor.dtype).removeprefix("torch."), op, inputs, own)
        self._exchange(send=[own] * self.size, receive=shares)

    def allgather(self, tensor: Tensor) -> None:
        shares = list(_bytes(tensor).view(self.size, -1))
        self._exchange(send=[shares[self.rank]] * self.size, receive=shares)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, self._timeout
        self._group.broadcast([_bytes(tensor)], options).wait()  # type: ignore[attr-defined]

    def close(self) -> None:
        del self._group
        self._store.close()

    def abort(self) -> None:
        self._sockets.cut()

    def _exchange(self, send: list[Tensor], receive: list[Tensor]) -> None:
        # Receives come first. Gloo sends only after the peer's "ready", which must not be queued
        # behind this side's data if both directions are to flow at once.
        group = self._group
        works = [group.recv([receive[peer]], peer, 0) for peer in self._peers if len(receive[peer])]  # type: ignore[attr-defined]
        works += [group.send([send[peer]], peer, 0) for peer in self._peers if len(send[peer])]  # type: ignore[attr-defined]
        for work in works:
            work.wait(self._timeout)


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
