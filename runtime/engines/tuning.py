"""Fits a host engine to the link that it finds. No result depends on these choices."""

# What a member has in flight. The least overlaps the sum with the wire, and stays in the cache.
_LEAST_CHUNKS, _MOST_BYTES = 2, 64 << 20
_MOST_CONNECTIONS = 4
# With this many connections in all, a member's peers already spread its traffic.
_ENOUGH_FLOWS = 8
_TRIAL_BYTES = 128 << 20
# Less of a gain may be noise.
_WORTHWHILE = 1.25
# Below this round trip the peers share a machine, whose processors an opening would only cost.
_FAR_SECONDS = 40e-6


def is_worth_opening(round_trip: float) -> bool:
    return round_trip >= _FAR_SECONDS


class Window:
    """How much to have in flight: more than the link holds during a round trip. It never shrinks,
    since a late peer looks like a slow link. Members need not agree on it.
    """

    def __init__(self, round_trip: float) -> None:
        self._round_trip = round_trip
        self._bytes = 0.0

    def has_room(self, chunks: int, in_flight: int, connections: int) -> bool:
        return chunks < _LEAST_CHUNKS * connections or in_flight < self._bytes

    def note(self, in_flight: int, seconds: float) -> None:
        """A chunk took so long, from when it had brought what was in flight to so many bytes."""
        held = in_flight * self._round_trip / max(seconds, self._round_trip, 1e-9)
        self._bytes = min(max(self._bytes, 2 * held), _MOST_BYTES)


class Connections:
    """How many to use to each peer, as clouds limit a single one to a part of the link.

    It doubles them for as long as that pays. All members make the same calls, and so agree.
    """

    def __init__(self, peers: int) -> None:
        self.count = 1
        self._most = min(_MOST_CONNECTIONS, _ENOUGH_FLOWS // max(1, peers))
        self._moved = 0
        self._last_pace = float("inf")

    def note(self, size: int) -> None:
        self._moved += size

    def is_review_due(self) -> bool:
        return self._most > 1 and self._moved >= _TRIAL_BYTES

    def review(self, seconds: float) -> None:
        """With the time that the bytes since the last review took, on which members have agreed."""
        pace, self._moved = seconds / self._moved, 0
        if pace * _WORTHWHILE > self._last_pace:
            self.count, self._most = self.count // 2, 0
        elif 2 * self.count <= self._most:
            self.count, self._last_pace = 2 * self.count, pace
        else:
            self._most = 0
