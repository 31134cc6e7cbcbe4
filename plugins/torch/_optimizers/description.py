"""What `logging_data()` says of an optimizer as it was made."""

import gc
import inspect
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from shoal._collectives import session
from shoal._collectives.framework import dtype_name
from shoal.runtime.base.settings import Settings
from shoal.torch import _internals

_RELEVANT = re.compile(
    r"(SHOAL|HOROVOD|BLUEFOG|NCCL|TORCH_NCCL|GLOO)_.*|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS"
)
_SECRET = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|DAEMON")
# What a URL has before its host, and after its path.
_IN_URL = re.compile(r"(?<=://)[^/]*@|\?.*")


def find_models(named_parameters: object, parameters: Collection[Tensor]) -> list[nn.Module]:
    """Horovod's optimizer is not given the model. This finds the one with its parameters."""
    if inspect.isgenerator(named_parameters):
        owner = inspect.getgeneratorlocals(named_parameters).get("self")
        if isinstance(owner, nn.Module):
            return [owner]
    wanted = set(map(id, parameters))
    scored = (
        (len(wanted.intersection(map(id, each.parameters()))), len(list(each.modules())), each)
        for each in all_modules()
    )
    count, _, best = max(scored, key=lambda each: each[:2], default=(0, 0, None))
    return [best] if count and best is not None else []


def all_modules() -> Iterator[nn.Module]:
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module) and _internals.is_constructed(each):
            yield each


def fusable_runs(parameters: list[Tensor], limit: int) -> list[list[Tensor]]:
    """The largest groups that the queue may fuse, if gradients come in the reverse order."""
    runs: list[list[Tensor]] = []
    open_runs: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        run, size = open_runs.get(kind := (parameter.dtype, parameter.device), ([], limit))
        if not run or size + parameter.nbytes > limit:
            runs.append(run := [])
            size = 0
        run.append(parameter)
        open_runs[kind] = run, size + parameter.nbytes
    return runs


def describe(
    models: list[nn.Module], parameters: list[Tensor], buckets: list[list[Tensor]]
) -> dict[str, Any]:
    indices = {parameter: index for index, parameter in enumerate(parameters)}
    return {
        "module_name": ", ".join(type(each).__name__ for each in models) or None,
        "world_size": session.size(),
        "rank": session.rank(),
        "devices": sorted({str(each.device) for each in parameters}),
        "num_parameter_tensors": len(parameters),
        "num_parameters": sum(each.numel() for each in parameters),
        "total_parameter_size_bytes": sum(each.nbytes for each in parameters),
        "dtypes": sorted(set(map(dtype_name, parameters))),
        "bucket_sizes": [sum(each.nbytes for each in bucket) for bucket in buckets],
        "bucket_indices": [[indices[each] for each in bucket] for bucket in buckets],
        "broadcast_buffers": False,
        "has_sync_bn": any(
            type(m).__name__ == "SyncBatchNorm" for each in models for m in each.modules()
        ),
        "engine": _engine(session.settings(), any(each.is_cuda for each in parameters)),
        "environment": {
            name: _IN_URL.sub("", value) if "://" in value else value
            for name, value in sorted(os.environ.items())
            if _RELEVANT.fullmatch(name) and not _SECRET.search(name)
        },
    }


def _engine(settings: Settings, is_on_gpu: bool) -> str:
    if is_on_gpu and not settings.gpu_through_host:
        return "nccl"
    if settings.engine in (None, "gloo"):
        return "shared memory" + " and gloo" * (session.machine_size() > 1)
    return str(settings.engine)
