"""Reduces gradients in 8 or 4 bits between nodes, and in full within them."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future

from shoal._collectives import session
from shoal._collectives.background import Task
from shoal._collectives.codecs import Codec
from shoal._collectives.islands import Islands
from shoal.torch._compression import Compressor, Quantizer
from shoal.torch._tensors import _host_copy

# A smaller tensor travels with the request that announces it, which no codec can beat.
_FEWEST_VALUES = 4096


def is_worth_quantizing(gradient: Tensor) -> bool:
    is_large = gradient.is_floating_point() and gradient.numel() > _FEWEST_VALUES
    return is_large and len(session.nodes().nodes) > 1


def start_allreduce(
    tensor: Tensor,
    codec: Codec,
    factor: float,
    name: str,
    then: Callable[[], object] | None = None,
) -> Callable[[], Tensor]:
    """Returns what waits for the sum times `factor`. That is the tensor itself, or a host copy."""
    is_direct = tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
    result = tensor if is_direct else _host_copy(tensor.detach(), torch.float32)
    jobs = _nodes().allreduce_(codec, result.detach().view(-1).numpy(), factor, name)
    task = Task(*jobs, then=then)

    def finish() -> Tensor:
        task.wait()
        return result

    return finish


def compression_hook(compression: Compressor, bucket: GradBucket) -> Future[Tensor]:
    """For `DistributedDataParallel.register_comm_hook`, with a `Compression.int8` or `int4`.

    The model must be on the default group, which must have the `shoal` backend.
    """
    if not isinstance(compression, Quantizer):
        raise TypeError(f"the hook's state must be Compression.int8 or int4, not {compression}")
    if "shoal" not in dist.get_backend():
        raise ValueError('compression_hook needs init_process_group("shoal")')
    gradients, size = bucket.buffer(), session.size()
    if not is_worth_quantizing(gradients):
        reduced = dist.all_reduce(gradients.div_(size), async_op=True).get_future()
        return reduced.then(lambda done: done.value()[0])  # type: ignore[no-any-return]
    # Made by hand, since DDP has no GPU work to order behind the host's.
    sent: Future[None] = Future()
    name = _bucket_names()(tuple(map(id, bucket.parameters())))
    finish = start_allreduce(
        gradients, compression.codec, 1 / size, name, lambda: sent.set_result(None)
    )

    def put_back(_: object) -> Tensor:
        result = finish()
        return gradients if result is gradients else gradients.copy_(result)

    return sent.then(put_back)


@functools.cache
def _nodes() -> Islands:
    return Islands(session.nodes().nodes)


@functools.cache
def _bucket_names() -> Callable[[tuple[int, ...]], str]:
    """DDP lays its buckets out anew after a step, and a residual must stay with its parameters."""
    numbers = itertools.count()
    return functools.cache(lambda parameters: f"DDP's bucket {next(numbers)}")


for _callbacks in (session.after_rendezvous, session.after_shutdown):
    _callbacks += [_nodes.cache_clear, _bucket_names.cache_clear]
