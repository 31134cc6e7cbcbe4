"""Times some of an optimizer's iterations, and notices how their graphs differ."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from shoal.runtime.devices import streams
from shoal.torch import _internals

# The first iteration warms up or compiles. So many after it are sampled, and then one in a period.
FIRST_SAMPLES = 10
_PERIOD = 100
_SAMPLES_KEPT = 1000
# Each time, with the moments between which it lies.
_SPANS = {
    "avg_forward_compute_time": ("forward", "forward end"),
    "avg_backward_compute_time": ("backward", "backward end"),
    "avg_backward_comm_time": ("communication", "communication end"),
    "avg_backward_compute_comm_overlap_time": ("communication", "backward end"),
}

_Moment = int | streams.Mark


class Meter:
    """It has hooks only during an iteration that it samples."""

    def __init__(self, device: torch.device) -> None:
        self.iteration = 1
        self.unused: set[str] = set()
        self.is_static = True
        self.is_sampling = False
        self._device = device
        self._moments: dict[str, _Moment] = {}
        self._order: list[str] = []
        self._first_order: list[str] | None = None
        self._registrations: list[RemovableHandle] = []
        self._unread: deque[dict[str, _Moment]] = deque()
        self._times = {name: deque[float](maxlen=_SAMPLES_KEPT) for name in _SPANS}
        self.samples = 0

    def note(self, moment: str) -> None:
        """An end counts the last time that it is noted, and a beginning the first."""
        if moment.endswith(" end") or moment not in self._moments:
            self._moments[moment] = self._now()

    def note_gradient(self, name: str) -> None:
        self.note("backward")
        self.note("backward end")
        self._order.append(name)

    def next_iteration(
        self, models: Callable[[], Iterable[nn.Module]], names: Callable[[], Iterable[str]]
    ) -> None:
        if self.is_sampling:
            self._finish_sample(names())
        self.iteration += 1
        self.is_sampling = self.iteration <= 1 + FIRST_SAMPLES or self.iteration % _PERIOD == 0
        for model in models() if self.is_sampling else ():
            _meters[model] = self
            self._registrations += [
                model.register_forward_pre_hook(_before_forward),
                model.register_forward_hook(_after_forward),
            ]

    def mean_times(self) -> dict[str, int | None]:
        """In nanoseconds."""
        self._read()
        return {
            name: round(statistics.fmean(each)) if each else None
            for name, each in self._times.items()
        }

    def _finish_sample(self, names: Iterable[str]) -> None:
        while self._registrations:
            self._registrations.pop().remove()
        if order := list(dict.fromkeys(self._order)):
            self.samples += 1
            self.unused |= set(names).difference(order)
            self._first_order = self._first_order or order
            self.is_static &= order == self._first_order
            self._read()
            self._unread.append(self._moments)
        self._moments, self._order = {}, []

    def _read(self) -> None:
        """Later than the sample, so that it need not wait for a GPU."""
        while self._unread:
            moments = self._unread.popleft()
            for name, (start, end) in _SPANS.items():
                if start in moments and end in moments:
                    self._times[name].append(max(0, _between(moments[start], moments[end])))

    def _now(self) -> _Moment:
        is_cuda = self._device.type == "cuda"
        return streams.mark(self._device, is_timed=True) if is_cuda else time.perf_counter_ns()


def _between(start: Any, end: Any) -> float:
    if isinstance(start, int):
        return float(end - start)
    for event in (start, end):
        event.synchronize()
    return float(1e6 * start.elapsed_time(end))


# The hooks are plain functions, so that a model can be copied and pickled meanwhile.
_meters = WeakIdKeyDictionary()


def _timing(model: nn.Module) -> Meter | None:
    """Not for a forward pass that evaluates, or that a checkpoint repeats during backward."""
    meter = _meters.get(model) if torch.is_grad_enabled() else None
    return meter if meter and "backward" not in meter._moments else None


@_internals.never_compiled
def _before_forward(model: nn.Module, inputs: Any) -> None:
    if meter := _timing(model):
        meter.note("forward")


@_internals.never_compiled
def _after_forward(model: nn.Module, inputs: Any, output: Any) -> None:
    if meter := _timing(model):
        meter.note("forward end")
        if isinstance(output, Tensor) and output.grad_fn:
            output.grad_fn.register_prehook(lambda _: meter.note("backward"))
