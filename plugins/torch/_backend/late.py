"""Lets a worker that starts in mid-training build its model alone. Its values come later."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from shoal._collectives import session

_FIRST_SYNC = ("_verify_param_shape_across_processes", "_sync_module_states")


@contextlib.contextmanager
def without_first_sync() -> Iterator[None]:
    """What DistributedDataParallel's `init_sync=False` does, which torch 2.6 lacks."""
    names = vars(sys.modules[DistributedDataParallel.__module__])
    steps = {each: names[each] for each in _FIRST_SYNC}
    names.update(dict.fromkeys(steps, lambda *arguments, **options: None))
    try:
        yield
    finally:
        names.update(steps)


def distribute_own_tensors() -> None:
    """Until it has joined, `distribute_tensor` takes this worker's values for rank 0's."""

    def take_own(
        output: Tensor, parts: list[Tensor], mesh: Any, mesh_dim: int = 0, **_: Any
    ) -> None:
        output.detach().copy_(parts[mesh.get_local_rank(mesh_dim)].detach())

    def replace(module: ModuleType) -> None:
        names = vars(module)
        names["mesh_scatter"] = _while_late(take_own, names["mesh_scatter"])
        names["mesh_broadcast"] = _while_late(lambda *_, **__: None, names["mesh_broadcast"])

    wrapt.register_post_import_hook(replace, "torch.distributed.tensor.placement_types")


def _while_late(stand_in: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return (stand_in if session.is_late() else original)(*arguments, **options)

    return call
