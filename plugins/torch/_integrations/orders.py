"""An epoch's order from a sampler that is not Shoal's, so that any process can draw it again."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from shoal._collectives.objects import broadcast_object
from shoal._elastic import arrays
from shoal.runtime.base.errors import StateError

T = TypeVar("T")
_DIFFERS = (
    "this worker's sampler gives another order than the job has been training on; the dataset has "
    "changed, or the sampler depends on the rank or on a random generator that is not torch's, "
    "NumPy's or Python's global one"
)


class Order(Generic[T]):
    """`seed` is all that a state need keep. Set it to None when an epoch ends."""

    def __init__(self, draw: Callable[[], T], generator: torch.Generator | None) -> None:
        """`generator` is the sampler's own, if it has one."""
        self._draw, self._generator = draw, generator
        # Rank 0's generators before the draw, and a digest of the result.
        self.seed: tuple[bytes, int] | None = None
        self._drawn: tuple[tuple[bytes, int], T] | None = None

    def get(self) -> T:
        """An epoch's first call is collective."""
        if self._drawn and self._drawn[0] == self.seed:
            return self._drawn[1]
        own = self._states()
        states = self.seed[0] if self.seed else broadcast_object(own, 0, "epoch order")
        self._set(states)
        order = self._draw()
        # A rank that is in step with rank 0 goes on as it would without Shoal.
        if self.seed or own != states:
            self._set(own, with_samplers=False)
        seed = states, zlib.crc32(pickle.dumps(order))
        if self.seed not in (None, seed):
            raise StateError(_DIFFERS)
        self.seed, self._drawn = seed, (seed, order)
        return order

    def iterate(self, loader: Iterable[Any]) -> Iterator[Any]:
        """A loader draws a seed as it starts. Only an epoch's first start may leave that trace."""
        with torch.random.fork_rng(devices=[], enabled=self.seed is not None):
            return iter(loader)

    def _states(self) -> bytes:
        states = {name: each.get() for name, each in arrays.current().generators().items()}
        states.pop("cuda", None)
        own = self._generator.get_state().numpy() if self._generator else None
        return pickle.dumps((states, own))

    def _set(self, pickled: bytes, with_samplers: bool = True) -> None:
        states, own = pickle.loads(pickled)
        for name, each in arrays.current().generators().items():
            if name in states:
                each.set(states[name])
        if self._generator and own is not None and with_samplers:
            self._generator.set_state(torch.from_numpy(own.copy()))
