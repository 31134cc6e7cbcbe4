"""A worker's way to its node's commits. With no daemon, the worker keeps them itself."""

import atexit
import mmap
import os
import sys

from shoal.runtime.client.link import DaemonLink
from shoal.runtime.commits.messages import Denied, Held, Obtain, VaultQuestion
from shoal.runtime.commits.store import CommitStore
from shoal.runtime.control.messages import Notice, Stage
from shoal.runtime.control.settings import Settings
from shoal.runtime.errors import HorovodInternalError, MismatchError, PeerLost, StateError

_ERRORS: dict[str, type[Exception]] = {error.__name__: error for error in (MismatchError, PeerLost)}


class CommitClient:
    """Outlasts generations, so that the buffers stay mapped. Use it from one thread."""

    def __init__(self, daemon_address: str | None, settings: Settings) -> None:
        self.daemon_address = daemon_address
        self._link: DaemonLink | None = None
        self._mappings: dict[int, mmap.mmap] = {}
        if daemon_address is None:
            self._store = CommitStore(settings, lambda text: print("shoal:", text, file=sys.stderr))
            self._store.take_charge(saves=True)
            atexit.register(self._flush, os.getpid())

    def ask(self, question: VaultQuestion) -> tuple[Held, memoryview]:
        """The answer, and the memory of its buffer, which is empty if it has none."""
        reply, descriptors = self._exchange(question)
        try:
            if isinstance(reply, Denied):
                raise _ERRORS.get(reply.error, StateError)(reply.reason)
            if reply.buffer is None:
                return reply, memoryview(b"")
            size = os.fstat(descriptors[0]).st_size
            if len(self._mappings.get(reply.buffer, b"")) < size:
                self._mappings[reply.buffer] = mmap.mmap(descriptors[0], size)
            return reply, memoryview(self._mappings[reply.buffer])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def tell(self, message: Stage | Notice) -> None:
        if self.daemon_address:
            self._exchange(message)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _flush(self, owner: int) -> None:
        if os.getpid() == owner:
            self._store.flush(None)

    def _exchange(
        self, question: VaultQuestion | Stage | Notice
    ) -> tuple[Held | Denied, list[int]]:
        if self.daemon_address is None:
            assert not isinstance(question, Obtain | Stage | Notice)
            answer = self._store.answer(question)
            buffer = answer.buffer if isinstance(answer, Held) else None
            return answer, [] if buffer is None else [os.dup(self._store.vault.descriptors[buffer])]
        self._link = self._link or DaemonLink(self.daemon_address, rank=-1)
        try:
            reply, descriptors = self._link.ask(question)
        except BaseException:
            self.close()  # Or the next question would get this one's answer.
            raise
        if not isinstance(reply, Held | Denied):
            raise HorovodInternalError(f"the daemon did not understand: {reply}")
        return reply, descriptors
