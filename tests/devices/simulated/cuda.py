"""`torch.cuda`, and futures that know about streams."""

import contextlib
from types import SimpleNamespace

import torch

from devices.simulated import streams
from devices.simulated.tensors import Memory


@contextlib.contextmanager
def _on_device(device):
    before = streams.current_gpu()
    streams.set_gpu(device)
    try:
        yield
    finally:
        streams.set_gpu(before)


@contextlib.contextmanager
def _on_stream(stream):
    stream = stream or streams.current()
    before = streams.current(stream.device)
    streams.set_current(stream)
    try:
        with _on_device(stream.device):
            yield
    finally:
        streams.set_current(before)


def _set_device(device):
    streams.require_health()
    streams.set_gpu(device)
    streams.contexts.add(streams.current_gpu())  # As cudaSetDevice does since CUDA 12.


def _pin(address, size, flags):
    streams.contexts.add(streams.current_gpu())
    Memory.pinned[address] = size
    return 0


class _Future(torch.futures.Future):
    """C++ would make a waiter's stream wait. Here the next operation on the value does."""

    def __class_getitem__(cls, _):
        return cls

    def __init__(self, *, devices=None):
        super().__init__()

    def set_result(self, result):
        for each in result if isinstance(result, list) else [result]:
            if isinstance(each, torch.Tensor) and each.is_cuda:
                each.untyped_storage().end = streams.current(each.device).record_event()
        super().set_result(result)


def install(gpus):
    stand_ins = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: bool(streams.contexts),
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda **_: True,
        "device_count": lambda: gpus,
        "current_device": streams.current_gpu,
        "set_device": _set_device,
        "device": _on_device,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": _on_stream,
        "current_stream": streams.current,
        "synchronize": streams.synchronize,
        "default_generators": tuple(torch.Generator() for _ in range(gpus)),
        "manual_seed_all": lambda seed: [
            each.manual_seed(seed) for each in torch.cuda.default_generators
        ],
        "get_rng_state_all": lambda: [each.get_state() for each in torch.cuda.default_generators],
        "get_device_capability": lambda device=None: (7, 0),
        "get_device_name": lambda device=None: "simulated GPU",
        "_sleep": lambda cycles: streams.delay(cycles / 2e9),
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: Memory.allocated,
        "max_memory_allocated": lambda device=None: Memory.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(Memory, "peak", Memory.allocated),
        "cudart": lambda: SimpleNamespace(
            cudaHostRegister=_pin, cudaHostUnregister=Memory.pinned.pop
        ),
    }
    vars(torch.cuda).update(stand_ins)
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.device_count = torch.cuda.device_count
    torch.accelerator.current_device_index = streams.current_gpu
    torch.accelerator.current_stream = streams.current
    torch._C._cuda_hasPrimaryContext = streams.contexts.__contains__
    torch.futures.Future = _Future
