"""Keeps torch's DistributedSampler in step with an elastic job's rank and size."""

import weakref
from typing import Any

from torch.utils.data import DistributedSampler

_POSITION = ("rank", "num_replicas", "num_samples", "total_size")
_samplers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def follow() -> None:
    """From now on. Copies and unpickled samplers go through `__new__` too."""

    def make_and_note(kind: type, *arguments: object, **options: object) -> object:
        sampler: object = object.__new__(kind)
        _samplers[id(sampler)] = sampler
        return sampler

    def explain(sampler: object, name: str) -> object:
        if name in _POSITION and "_is_from_before_a_resize" in vars(sampler):
            raise ValueError(
                f"this {type(sampler).__name__} is from before a resize; make it inside "
                "elastic.run, or use GlobalBatchSampler"
            )
        return object.__getattribute__(sampler, name)

    sampler_class: Any = DistributedSampler
    sampler_class.__new__, sampler_class.__getattr__ = staticmethod(make_and_note), explain


def renew(old: tuple[int, int], new: tuple[int, int]) -> None:
    """Those that had the job's rank and size. Others divide their data in a way of their own."""
    for sampler in list(_samplers.values()) if old != new else ():
        known = vars(sampler)
        if (known.get("rank"), known.get("num_replicas")) != old:
            known["_has_its_own_division"] = True  # The job's may come to equal it.
        if "_has_its_own_division" in known:
            continue
        if type(sampler).__init__ is DistributedSampler.__init__:
            (rank, size), epoch = new, sampler.epoch
            kept = {name: known[name] for name in ("shuffle", "seed", "drop_last")}
            sampler.__init__(sampler.dataset, size, rank, **kept)
            sampler.epoch = epoch
        else:  # There is no telling what else its constructor has made of them.
            for name in _POSITION:
                known.pop(name, None)
            known["_is_from_before_a_resize"] = True
