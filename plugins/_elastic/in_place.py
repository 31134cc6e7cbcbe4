"""Values that are restored where they are, since the script has other references to them."""

import random
import warnings
from typing import Any, Protocol, runtime_checkable

import numpy as np

from shoal._data.samplers import ElasticSampler
from shoal._elastic.group import Group
from shoal._elastic.packing import Packed
from shoal._elastic.values import Values

GENERATORS = random.Random, np.random.Generator, np.random.RandomState


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def is_kept_in_place(value: object) -> bool:
    """As a check against `Stateful`, which takes too long for every step."""
    return isinstance(value, GENERATORS) or (
        hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    )


def generator_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def warn_of_overwritten(generators: list[str], group: Group) -> None:
    for name in generators if group.rank() == 1 else ():
        warnings.warn(
            f"the ranks' {name!r} differ, and from now on all draw what rank 0 does; to keep them "
            f"apart, call state.keep_per_rank({name!r})",
            stacklevel=1,
        )


class InPlaceValues(Values):
    """Keeps random generators, and whatever has `state_dict` and `load_state_dict`."""

    def note_overwritten(self, names: list[str]) -> None:
        generators = [name for name in names if isinstance(getattr(self.owner, name), GENERATORS)]
        warn_of_overwritten(generators, self._group)

    def sync_unpacked(self) -> None:
        for name in self.names:
            if isinstance(sampler := getattr(self.owner, name), ElasticSampler):
                sampler.reset()

    def _capture(self, name: str) -> object:
        if isinstance(value := getattr(self.owner, name), GENERATORS):
            return generator_state(value)
        return value.state_dict() if is_kept_in_place(value) else value

    def _install(self, name: str, packed: Packed, is_sync: bool) -> None:
        self._load(name, packed.value(name, borrow=False), is_sync)

    def _load(self, name: str, captured: Any, is_sync: bool) -> None:
        if isinstance(value := getattr(self.owner, name), GENERATORS):
            set_generator_state(value, captured)
        elif is_kept_in_place(value):
            value.load_state_dict(captured)
        else:
            setattr(self.owner, name, captured)
