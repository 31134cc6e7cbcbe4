"""Where the members of a torch process group leave their addresses for each other."""

from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.protocol.requests import Lookup, Set
from shoal.runtime.transport.link import DaemonLink


class DaemonStore(Store):
    """Uses the daemons' key-value store, which opens no port.

    A wait fails when the generation ends.
    """

    def __init__(self, daemon_address: str, generation: int, prefix: str) -> None:
        super().__init__()
        self._link = DaemonLink(daemon_address, rank=-1)
        self._generation = generation
        self._prefix = prefix

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._ask(Set(self._prefix + key, data, self._generation))

    def get(self, key: str) -> bytes:
        return self._ask(Lookup(self._prefix + key, self._generation))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        """torch polls for other ranks' distress signals, which Shoal carries itself."""
        return False

    def close(self) -> None:
        self._link.close()

    def _ask(self, request: Set | Lookup) -> bytes:
        reply, _ = self._link.ask(request)
        if not isinstance(reply, Set):
            raise PeerLost("the job ended while its engines were connecting")
        return reply.value
