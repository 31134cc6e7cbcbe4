"""Says why each generation follows the last."""

from shoal.runtime.membership.absence import name_hosts
from shoal.runtime.membership.node_table import NodeRecord
from shoal.runtime.protocol.inspection import Cause


class Causes:
    def __init__(self) -> None:
        self._size = 0
        # The size that the job had before it lost the ranks that it has yet to get back.
        self._size_before_loss = 0
        self._leavers: dict[int, NodeRecord] = {}
        self._has_fault = False

    def note_member(self, node: NodeRecord, has_failed: bool) -> None:
        if node.is_leaving:
            self._leavers[node.id] = node
        else:
            self._has_fault |= has_failed

    def note_resize(self) -> None:
        self._size_before_loss = 0

    def explain(self, size: int) -> tuple[Cause, str]:
        """Call this once for each new generation. Also returns the hosts that were drained."""
        earlier, self._size = self._size, size
        drained, self._leavers = name_hosts(list(self._leavers.values())), {}
        has_fault, self._has_fault = self._has_fault, False
        if has_fault or drained:
            self._size_before_loss = max(self._size_before_loss, earlier)
            return "fault" if has_fault else "drain", drained
        return "replacement" if earlier < min(size, self._size_before_loss) else "resize", ""
