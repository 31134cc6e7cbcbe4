"""Lets ranks that another launcher started meet, through a torch store."""

import functools
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import msgspec
from torch._C._distributed_c10d import PrefixStore, TCPStore

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.base.foreign import ForeignJob, StoreAddress
from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.base.settings import Settings

# Rank 0 may be slow to reach `init()`. This is what torchrun allows its nodes.
_CONNECT_TIMEOUT = timedelta(seconds=600)
_TOKEN_BYTES = 8


class StoreRendezvous:
    """torchrun's store outlives restarts, and its nodes count those differently. So rank 0 names
    each round at random, and a rank accepts only a result that holds its own random token.
    """

    def __init__(self, job: ForeignJob, settings: Settings) -> None:
        self._job = job
        self._settings = settings
        store = _open(job.store, job.rank) if isinstance(job.store, StoreAddress) else job.store
        self._store = PrefixStore("shoal", store)

    def allgather(self, payload: bytes) -> list[bytes]:
        entry = secrets.token_bytes(_TOKEN_BYTES) + payload
        entries = self._lead(entry) if self._job.rank == 0 else self._follow(entry)
        return [each[_TOKEN_BYTES:] for each in entries]

    def _lead(self, entry: bytes) -> list[bytes]:
        store, name = self._store, secrets.token_hex(8)
        keys = [f"{name}/{rank}" for rank in range(self._job.size)]
        store.set(keys[0], entry)  # type: ignore[arg-type]
        store.set("round", name)

        def missing() -> str:
            return describe_ranks(rank for rank, key in enumerate(keys) if not store.check([key]))

        for _ in self._polls(missing):
            if store.check(keys):
                break
        entries = [store.get(key) for key in keys]
        store.set(f"{name}/all", msgspec.msgpack.encode(entries))  # type: ignore[arg-type]
        # If this rank runs the store and is about to fail, the others must have read the reason.
        for _ in self._polls(lambda: "the other ranks"):
            if store.add(f"{name}/read", 0) == self._job.size - 1:
                break
        return entries

    def _follow(self, entry: bytes) -> list[bytes]:
        store, name = self._store, None
        for _ in self._polls(None):
            if store.check(["round"]) and (latest := store.get("round").decode()) != name:
                name = latest
                store.set(f"{name}/{self._job.rank}", entry)  # type: ignore[arg-type]
            if name and store.check([f"{name}/all"]):
                entries = msgspec.msgpack.decode(store.get(f"{name}/all"), type=list[bytes])
                if entry in entries:
                    store.add(f"{name}/read", 1)
                    break
        return entries

    def _polls(self, missing: Callable[[], str] | None) -> Iterator[None]:
        """Paces a wait, and applies the stall warning and limit to it."""
        warning, limit = self._settings.stall_warning, self._settings.stall_limit
        started, warnings = time.monotonic(), 0
        while True:
            yield
            waited = time.monotonic() - started
            if limit and waited >= limit:
                raise PeerLost(f"init() has waited {waited:.0f} s, which is the stall limit")
            # The others speak up later, in case it is rank 0 that is missing.
            if warning and waited >= warning * (warnings + 1) * (1 if missing else 2):
                warnings += 1
                whom = missing() if missing else "rank 0 or others"
                print(f"shoal: init() has waited {waited:.0f} s for {whom}", file=sys.stderr)
            time.sleep(min(0.05, 0.001 + waited / 10))


@functools.cache
def _open(address: StoreAddress, rank: int) -> TCPStore:
    serves = rank == 0 and not address.is_running
    listener = None
    if serves and address.host == "127.0.0.1":
        listener = socket.create_server((address.host, address.port)).detach()
    return TCPStore(
        address.host,
        address.port,
        is_master=serves,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        # The script may start torch.distributed on the same port.
        multi_tenant=True,
        master_listen_fd=listener,
    )
