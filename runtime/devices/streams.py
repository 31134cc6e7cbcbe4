"""A GPU runs each stream's work in order, some time after the host has queued it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import torch
from torch import Tensor

# A point in a stream. It has `query`, `synchronize` and, if timed, `elapsed_time`.
Mark: TypeAlias = torch.cuda.Event
Purpose = Literal["collectives", "results", "commits"]


def mark(device: torch.device, is_timed: bool = False) -> Mark:
    """After all that the current stream has been given so far."""
    event = torch.cuda.Event(enable_timing=is_timed)
    event.record(torch.cuda.current_stream(device))
    return event


def follow(point: Mark, device: torch.device, tensors: Iterable[Tensor] = ()) -> None:
    """Lets the current stream use tensors that another makes before `point`. The host goes on."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(point)
    for tensor in tensors:
        # Or the allocator would reuse its memory as soon as the stream that made it is done.
        tensor.record_stream(stream)


@contextlib.contextmanager
def aside(device: torch.device, purpose: Purpose) -> Iterator[None]:
    """Makes a side stream current, whose work overlaps the script's."""
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device, purpose)):
        yield


def current_handle(device: torch.device) -> int:
    """For another library."""
    return int(torch.cuda.current_stream(device).cuda_stream)


def wait_for_all(device: torch.device) -> None:
    torch.cuda.synchronize(device)


@functools.cache
def _side_stream(device: torch.device, purpose: Purpose) -> torch.cuda.Stream:
    """They outlast generations, since the allocator keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device, priority=0 if purpose == "commits" else -1)
