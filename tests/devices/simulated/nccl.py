"""libnccl's C functions. A call only queues a kernel, and kernels exchange their data as files.

A kernel waits for ever for a rank that has gone. An aborted one ends with garbage and no error,
and so do the other ranks' kernels that were waiting for its data.
"""

import ctypes
import functools
import os
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from devices.simulated import streams, tensors

SYSTEM_ERROR, INVALID_ARGUMENT, IN_PROGRESS = 2, 4, 7
_DTYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905
_OPS = (torch.add, torch.mul, torch.maximum, torch.minimum)
# Seconds between looks for a file, and that each kernel takes.
_PAUSE = _LATENCY = 0.002
_communicators = {}

# For tests to set: a function that is called when a communicator is about to be made.
knobs = SimpleNamespace(before_connecting=lambda: None)
# The value of NCCL_SOCKET_IFNAME at the first use, which NCCL keeps.
interface = functools.cache(lambda: os.environ.get("NCCL_SOCKET_IFNAME"))


class _Communicator:
    def __init__(self, folder, rank, size):
        self._folder, self.rank, self._size = folder, rank, size
        self.gpu, self.aborted = streams.current_gpu(), threading.Event()
        self._calls, self._launching, self._is_connected = 0, None, False
        self.error = 0
        streams.contexts.add(self.gpu)
        self._post(0, b"")

    def status(self):
        """A call's kernel reaches its stream only once this has been asked."""
        if launch := self._launching:
            self._launching = None
            launch()
            return IN_PROGRESS
        self._is_connected = self._is_connected or all(each.exists() for each in self._files(0))
        return self.error or (0 if self._is_connected else IN_PROGRESS)

    def launch(self, stream, source, size, target, target_size, combine):
        stream, tensor = streams.by_handle[stream], tensors.last_addressed()()
        assert not self.aborted.is_set(), "the communicator has been freed"
        if not self._is_connected or self._launching or stream.device_index != self.gpu:
            return INVALID_ARGUMENT
        assert tensor.is_cuda
        self._calls += 1

        def kernel(number=self._calls, keeps_memory=tensor.untyped_storage()):  # noqa: B008
            self.aborted.wait(_LATENCY)
            self._post(number, b"" if self.aborted.is_set() else ctypes.string_at(source, size))
            parts = self._collect(number)
            if all(parts):
                ctypes.memmove(target, combine(parts), target_size)
            else:
                ctypes.memset(target, 0x3F, target_size)  # Finite, so that nothing skips it.
            if number > 2:
                self._files(number - 2)[self.rank].unlink()

        self._launching = lambda: stream.put(kernel)
        return IN_PROGRESS

    def _files(self, number):
        return [self._folder / f"{number}.{rank}" for rank in range(self._size)]

    def _post(self, number, data):
        (draft := self._folder / f"draft.{self.rank}").write_bytes(data)
        draft.rename(self._files(number)[self.rank])

    def _collect(self, number):
        parts = []
        for file in self._files(number):
            while self.error or not file.exists():
                if self.aborted.wait(_PAUSE):
                    return [b""]
            try:
                parts.append(file.read_bytes())
            except FileNotFoundError:  # Its rank has aborted, and gone on.
                return [b""]
        return parts


def _unique_id(identity):
    interface()
    folder = os.fsencode(Path(tempfile.mkdtemp(prefix="nccl-", dir=".")).name)
    ctypes.memmove(identity, folder, len(folder))
    return 0


def _init(made, size, identity, rank, config):
    interface()
    knobs.before_connecting()
    communicator = _Communicator(Path(bytes(identity).rstrip(b"\0").decode()), rank, size)
    made.contents.value = id(communicator)
    _communicators[id(communicator)] = communicator
    while config.contents.blocking and communicator.status():
        time.sleep(_PAUSE)
    return IN_PROGRESS


def _status(handle, status):
    communicator = _communicators[handle.value]
    assert not communicator.aborted.is_set(), "the communicator has been freed"
    status.contents.value = communicator.status()
    return 0


def _abort(handle):
    streams.contexts.add(streams.current_gpu())
    _communicators[handle.value].aborted.set()
    return 0


def _allreduce(source, target, count, code, op, handle, stream):
    dtype = getattr(torch, _DTYPES[code])

    def combine(parts):
        inputs = (torch.frombuffer(bytearray(each), dtype=dtype) for each in parts)
        return functools.reduce(_OPS[op], inputs).view(torch.uint8).numpy().tobytes()

    size = count * dtype.itemsize
    return _communicators[handle.value].launch(stream, source, size, target, size, combine)


def _broadcast(source, target, count, code, root, handle, stream):
    size = count * getattr(torch, _DTYPES[code]).itemsize
    communicator = _communicators[handle.value]
    return communicator.launch(stream, source, size, target, size, lambda parts: parts[root])


def _allgather(source, target, count, code, handle, stream):
    size = count * getattr(torch, _DTYPES[code]).itemsize
    communicator = _communicators[handle.value]
    return communicator.launch(stream, source, size, target, size * communicator._size, b"".join)


def break_connections():
    """This rank's kernels then wait for ever, and NCCL reports an error if it is asked."""
    for each in _communicators.values():
        each.error = SYSTEM_ERROR


def install():
    from shoal.runtime.devices import gpus

    gpus.nccl_library = lambda: SimpleNamespace(
        ncclGetUniqueId=_unique_id,
        ncclCommInitRankConfig=_init,
        ncclCommGetAsyncError=_status,
        ncclCommAbort=_abort,
        ncclGetErrorString=lambda status: b"simulated error %d" % status,
        ncclGetLastError=lambda communicator: b"",
        ncclAllReduce=_allreduce,
        ncclBroadcast=_broadcast,
        ncclAllGather=_allgather,
    )
