"""`NumpyState`."""

from shoal._elastic.in_place import InPlaceValues
from shoal._elastic.object_state import ObjectState
from shoal._elastic.values import Values


class NumpyState(ObjectState):
    """Restores in place: samplers, random generators, and whatever has `state_dict` and
    `load_state_dict`. Arrays and other values are replaced by copies.
    """

    def sync(self) -> None:
        super().sync()
        self._tracked_values().sync_unpacked()

    def _tracked_values(self) -> Values:
        return InPlaceValues(self, self._declared, self._journal.group)
