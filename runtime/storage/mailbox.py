"""One rank's side of a window, as any process of its node sees it."""

import msgspec

from shoal.runtime import _core

# A copy is a fifth slower if its target lies a little further into a page than its source.
_PAGE, _LINE = 4096, 64


class Allocation(msgspec.Struct, frozen=True, array_like=True):
    """Where a tensor lies in a node's arena: `start` bytes into an allocation."""

    offset: int
    size: int
    start: int = 0


class Mailbox:
    """A ledger, and a buffer for each in-neighbour."""

    def __init__(self, memory: _core.Mapping, ranks: int, dtype: str, tensor_bytes: int) -> None:
        self.memory = memory
        self.ledger = _core.Ledger(memory, ranks)
        self._dtype = dtype
        self._bytes = tensor_bytes
        self._stride = _aligned(tensor_bytes, tensor_bytes)
        self._buffers = memoryview(memory)[_aligned(_core.Ledger.bytes_for(ranks), tensor_bytes) :]

    @staticmethod
    def bytes_for(ranks: int, buffers: int, tensor_bytes: int) -> int:
        ledger = _aligned(_core.Ledger.bytes_for(ranks), tensor_bytes)
        return ledger + buffers * _aligned(tensor_bytes, tensor_bytes)

    def buffer(self, index: int) -> memoryview:
        return self._buffers[index * self._stride :][: self._bytes]

    def write(self, target: memoryview, data: object, weight: float, adds: bool) -> None:
        """`target` is a buffer, or a part of one."""
        if adds:
            _core.mix(self._dtype, [target, data], [1.0, weight], [target])
        else:
            _core.mix(self._dtype, [data], [weight], [target])

    def record(self, sender: int, p: float | None, adds: bool) -> None:
        """Books a transfer whose data has been written. `p` has its weight already."""
        if p is not None:
            self.ledger.set_p(sender, self.ledger.p(sender) + p if adds else p)
        if not adds:
            self.ledger.count_version(sender)


def _aligned(size: int, tensor_bytes: int) -> int:
    unit = _PAGE if tensor_bytes >= _PAGE else _LINE
    return -(-size // unit) * unit
