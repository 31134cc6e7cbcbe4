"""A worker's way to its node's commits and tables. With no daemon, the worker keeps them itself."""

import atexit
import contextlib
import ctypes
import importlib
import mmap
import os
import sys
import threading
from typing import Any

import msgspec

from shoal.runtime import _core
from shoal.runtime.base.errors import HorovodInternalError, MismatchError, PeerLost, StateError
from shoal.runtime.base.settings import Settings
from shoal.runtime.protocol.commits import CommitRequest, Denied, Held, Name
from shoal.runtime.protocol.control import Refusal
from shoal.runtime.protocol.inspection import Delay
from shoal.runtime.protocol.requests import Announcement, Reply, Stage, WorkerRequest
from shoal.runtime.protocol.stdio import Notice
from shoal.runtime.protocol.tables import (
    ListTables,
    Opened,
    OpenTable,
    SettleTables,
    ShardListing,
    ShardName,
    Spec,
)
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.shard_store import ShardStore, map_table
from shoal.runtime.storage.store import UNSAVED, CommitStore
from shoal.runtime.transport.link import DaemonLink

_ERRORS: dict[str, type[Exception]] = {error.__name__: error for error in (MismatchError, PeerLost)}


class CommitClient:
    """Outlasts generations, so that the buffers stay mapped. Threads take turns with it."""

    def __init__(self, daemon_address: str | None, settings: Settings) -> None:
        self.daemon_address = daemon_address
        self._link: DaemonLink | None = None
        self._mappings: dict[int, mmap.mmap] = {}
        self._turn = threading.RLock()
        if daemon_address is None:
            self._arena = SharedArena()
            # An id in the environment would be that of a job whose worker started this process.
            settings = msgspec.structs.replace(settings, job_id="")
            self._store = CommitStore(settings, _warn, ShardStore(self._arena))
            try:
                self._store.check()
            except OSError as error:
                raise StateError(str(error)) from None
            self._store.take_charge(saves=True)
            self._flushed: Name | None = None
            if settings.state_dir:
                self._flush_at_exit(settings.elastic_timeout)

    def ask(self, request: CommitRequest | SettleTables) -> tuple[Held, memoryview]:
        """The answer, and the memory of its buffer, which is empty if it has none."""
        reply, descriptors = self._exchange(request)
        try:
            assert isinstance(reply, Held)
            if reply.buffer is None:
                return reply, memoryview(b"")
            size = os.fstat(descriptors[0]).st_size
            with self._turn:
                if len(self._mappings.get(reply.buffer, b"")) < size:
                    self._mappings[reply.buffer] = mmap.mmap(descriptors[0], size)
                return reply, memoryview(self._mappings[reply.buffer])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def open_table(self, shard: ShardName, spec: Spec) -> _core.Table:
        if self.daemon_address is None:
            return map_table(
                self._arena.descriptor, self._store.shard_store.open(shard, spec).allocations, spec
            )
        reply, (descriptor,) = self._exchange(OpenTable(shard, spec))
        try:
            assert isinstance(reply, Opened)
            return map_table(descriptor, reply, spec)
        finally:
            os.close(descriptor)

    def list_tables(self) -> dict[ShardName, list[Spec]]:
        reply = (
            self._exchange(ListTables())[0]
            if self.daemon_address
            else self._store.shard_store.listing()
        )
        assert isinstance(reply, ShardListing)
        return dict(reply.shards)

    def tell(self, message: Stage | Notice | Delay) -> None:
        if self.daemon_address:
            self._exchange(message)

    def announce(self, announcement: Announcement) -> None:
        if self.daemon_address:
            with self._turn:
                self._daemon().tell(announcement)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _flush_at_exit(self, seconds: float) -> None:
        # Clients of object stores look names up in thread pools, which close before `atexit` runs.
        # Their own hook must be there already, to run after this one.
        importlib.import_module("concurrent.futures.thread")
        with contextlib.suppress(RuntimeError):  # The main thread has ended.
            threading._register_atexit(self._flush, os.getpid(), seconds)  # type: ignore[attr-defined]
        atexit.register(self._flush, os.getpid(), seconds)

    def _flush(self, owner: int, seconds: float) -> None:
        if os.getpid() == owner and self._flushed != self._store.newest_name:
            self._flushed, is_saved = self._store.newest_name, False
            try:
                is_saved = self._store.flush(seconds)
            finally:
                if not is_saved:
                    end_as_unsaved()

    def _exchange(self, request: WorkerRequest) -> tuple[Reply, list[int]]:
        with self._turn:
            reply, descriptors = (
                self._ask_daemon(request) if self.daemon_address else self._ask_self(request)
            )
        if isinstance(reply, Denied):
            raise _ERRORS.get(reply.error, StateError)(reply.reason)
        if isinstance(reply, Refusal):
            raise HorovodInternalError(f"the daemon refused: {reply.reason}")
        return reply, descriptors

    def _ask_self(self, request: Any) -> tuple[Reply, list[int]]:
        answer = self._store.answer(request)
        buffer = answer.buffer if isinstance(answer, Held) else None
        return answer, [] if buffer is None else [
            os.dup(self._store.checkpoints.descriptors[buffer])
        ]

    def _daemon(self) -> DaemonLink:
        assert self.daemon_address
        self._link = self._link or DaemonLink(self.daemon_address, rank=-1)
        return self._link

    def _ask_daemon(self, request: WorkerRequest) -> tuple[Reply, list[int]]:
        try:
            return self._daemon().ask(request)
        except BaseException:
            self.close()  # Or the next request would get this one's answer.
            raise


def end_as_unsaved() -> None:
    """Changes the status of a process that is exiting, and lets Python finish its clean-up."""
    if not hasattr(sys, "last_value"):  # An uncaught exception has its own status.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(UNSAVED), None)


def _warn(text: str) -> None:
    print("shoal:", text, file=sys.stderr)
