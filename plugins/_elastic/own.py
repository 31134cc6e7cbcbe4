"""What each rank keeps for itself: the values that it has declared, and its random generators.

A commit has a *seat* for each rank. A survivor keeps its seat, and a newcomer takes a free one.
"""

import pickle
import zlib
from typing import Any, NamedTuple

import msgspec

from shoal._elastic import arrays
from shoal._elastic.packing import Packed
from shoal._elastic.values import Values
from shoal.runtime.protocol.commits import Name

# A node keeps two commits, and a third may have been cut short.
_REMEMBERED = 3


class Seat(NamedTuple):
    generators: dict[str, Any]
    values: Packed


class _Stored(msgspec.Struct, array_like=True):
    """Snapshots hold this, so its form is part of the format."""

    # Each is a pickle of the generators' states, and the values.
    seats: list[tuple[bytes, bytes]]
    # A rank that commits alone has only its own, which is not free.
    has_all: bool
    seeds: dict[str, int | None]


class Own:
    def __init__(self) -> None:
        # A digest of each generator as the script left it, or None once ranks have differed in it.
        self.seeds: dict[str, int | None] = {}
        # This rank's seat in each of the last commits, after its number there.
        self._seats: dict[Name, tuple[int, Seat]] = {}
        # All ranks' seats in the last commit that they made together, and in the last one loaded.
        self.newest = self.loaded = b""

    def note_seeds(self) -> None:
        for name, generator in arrays.current().generators().items():
            if name not in self.seeds:
                self.seeds[name] = zlib.crc32(pickle.dumps(generator.get()))

    def compare_seeds(self, everyones: list[dict[str, int | None]]) -> None:
        for name, seed in self.seeds.items():
            if any(each.get(name, seed) != seed for each in everyones):
                self.seeds[name] = None

    @property
    def numbers(self) -> dict[Name, int]:
        return {commit: number for commit, (number, _) in self._seats.items()}

    def remember(self, commit: Name, number: int, seat: Seat) -> None:
        self._seats[commit] = number, seat
        self._seats = dict(list(self._seats.items())[-_REMEMBERED:])

    def at(self, commit: Name) -> Seat | None:
        """Or at the last commit that this rank took part in."""
        found = self._seats.get(commit) or next(reversed(self._seats.values()), None)
        return found[1] if found else None

    def encode(self, seats: list[tuple[bytes, bytes]], has_all: bool) -> bytes:
        return msgspec.msgpack.encode(_Stored(seats, has_all, self.seeds))

    def inherit(self, values: Values, encoded: bytes, number: int, salt: object) -> None:
        """With no free seat, a newcomer keeps the values that it was made with.

        Its generators would repeat the job's first draws. So those that the script seeds alike on
        all ranks follow the others', and the rest are seeded anew.
        """
        stored = _decode(encoded)
        seat = self._seat_in(stored, number)
        for name, generator in arrays.current().generators().items():
            if name not in seat.generators:
                own_part = None if self.seeds.get(name) else number
                generator.seed(zlib.crc32(pickle.dumps((generator.get(), salt, own_part))))
        self.compare_seeds([stored.seeds])
        install(values, seat)

    def take_generators(self, values: Values, encoded: bytes, commit: Name) -> None:
        """A survivor's, from its seat in that commit or else from ranks that were seeded alike."""
        seat = self._seat_in(_decode(encoded), self.numbers.get(commit))
        install(values, seat._replace(values=Packed()))

    def _seat_in(self, stored: _Stored, number: int | None) -> Seat:
        if stored.has_all and number is not None and number < len(stored.seats):
            pickled, packed = stored.seats[number]
            return Seat(pickle.loads(pickled), Packed.from_bytes(packed))
        states = pickle.loads(stored.seats[0][0]) if stored.seats else {}
        alike = {
            name for name, seed in self.seeds.items() if seed and seed == stored.seeds.get(name)
        }
        return Seat({name: each for name, each in states.items() if name in alike}, Packed())


def _decode(encoded: bytes) -> _Stored:
    return msgspec.msgpack.decode(encoded, type=_Stored) if encoded else _Stored([], False, {})


def capture(values: Values, per_rank: set[str]) -> Seat:
    states = {name: each.get() for name, each in arrays.current().generators().items()}
    return Seat(states, values.pack(sorted(per_rank)).copy(to_host=False) if per_rank else Packed())


def to_bytes(seat: Seat) -> tuple[bytes, bytes]:
    return pickle.dumps(seat.generators), seat.values.to_bytes()


def install(values: Values, seat: Seat, with_generators: bool = True) -> None:
    for name, generator in arrays.current().generators().items() if with_generators else ():
        if name in seat.generators:
            generator.set(seat.generators[name])
    values.install(seat.values, seat.values.objects.keys() & values.per_rank())
