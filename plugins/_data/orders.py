"""The order of an epoch's samples. Stored positions refer to it, so none of this may change."""

import array
import hashlib
import math
import random
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

# Up to this length an epoch is shuffled as a list, which the first release did at any length.
LONGEST_LIST = 2_000_000
_ROUNDS = 6
# NumPy needs about as long for this many positions as for one.
_AT_ONCE = 2048

# The samples at some positions of the epoch.
Order = Callable[[range], list[int]]


def numpy_list(length: int, seed: int, epoch: int) -> Order:
    samples = np.arange(length, dtype=np.min_scalar_type(length))
    # NumPy promises that this older generator's stream never changes.
    np.random.RandomState([seed % 2**32, epoch]).shuffle(samples)
    return lambda at: samples[at.start : at.stop : at.step].tolist()


def python_list(length: int, seed: int, epoch: int) -> Order:
    """Horovod's."""
    samples = array.array("q", range(length))
    random.Random(seed + epoch).shuffle(samples)
    return lambda at: samples[at.start : at.stop : at.step].tolist()


class Permutation:
    """A shuffle that is computed for each position, in constant time and memory.

    It is a Feistel network on the two digits of a position, in the smallest base that has room for
    all. The few results beyond the length go through it again, until they fall within.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = np.uint64(length)
        self._base = np.uint64(math.isqrt(max(0, length - 1)) + 1)
        digest = hashlib.blake2b(f"{seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
        self._keys = np.frombuffer(digest, "<u8")
        self._recent: tuple[range, Sequence[int]] = range(0), []

    def __call__(self, at: range) -> list[int]:
        positions, samples = self._recent
        if at and not (at.step == positions.step and at[0] in positions and at[-1] in positions):
            stop = min(max(at.stop, at.start + _AT_ONCE * at.step), int(self._length))
            positions = range(at.start, stop, at.step)
            self._recent = positions, (samples := self._compute(positions))
        first = (at.start - positions.start) // at.step
        return list(samples[first : first + len(at)])

    def _compute(self, at: range) -> list[int]:
        offsets = np.arange(len(at), dtype=np.uint64) * np.uint64(at.step)
        values = self._encipher(offsets + np.uint64(at.start))
        while (beyond := values >= self._length).any():
            values[beyond] = self._encipher(values[beyond])
        samples: list[int] = values.tolist()
        return samples

    def _encipher(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        high, low = np.divmod(values, self._base)
        for key in self._keys:
            high, low = low, (high + _mix(low + key)) % self._base
        result: NDArray[np.uint64] = high * self._base + low
        return result


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer, less a bit, so that a digit can be added without overflow."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (values ^ (values >> np.uint64(31))) >> np.uint64(1)
