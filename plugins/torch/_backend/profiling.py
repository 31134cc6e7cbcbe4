"""Shows a group's calls in `torch.profiler`, under the names that Gloo's and NCCL's have there."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from shoal.torch._backend.work import Work

F = TypeVar("F", bound=Callable[..., Work])
_autograd: Any = torch.autograd
# The profiler takes a span that ends on its first thread for the parent of whatever ran meanwhile.
_ender = ThreadPoolExecutor(1, "shoal-profile")


def profiled(title: str, inputs_at: int = 0) -> Callable[[F], F]:
    """A span lasts until the work is seen to be done. It has the shapes of that argument."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call(group: object, *arguments: Any, **options: Any) -> Work:
            if not _autograd._profiler_enabled():
                return method(group, *arguments, **options)
            inputs = tensors_in(arguments[inputs_at : inputs_at + 1])
            span = _autograd._record_function_with_args_enter(f"shoal:{title}", *inputs)
            # Through a future, any thread can end the span, even after the profile has stopped.
            ended: torch.futures.Future[None] = torch.futures.Future()
            torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(span, ended)
            try:
                work = method(group, *arguments, **options)
            except BaseException:
                ended.set_result(None)
                raise
            work.when_settled(lambda: _ender.submit(ended.set_result, None).result())
            return work

        return cast(F, call)

    return decorate


def tensors_in(nested: object) -> list[Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for each in nested for tensor in tensors_in(each)]
    return [nested] if isinstance(nested, Tensor) else []
