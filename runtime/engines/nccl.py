"""NCCL, for CUDA tensors, through its C interface.

torch's ProcessGroupNCCL cannot outlive a peer. Its `abort` needs a lock that `getNcclComm` holds
for as long as the communicator is being made, even a non-blocking one. And after an error its
watchdog ends the process, or if told not to, sleeps for a minute with the list of work locked.
"""

import ctypes
import functools
import threading
import time
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p, pointer
from typing import Any

import torch
from torch import Tensor

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.devices import gpus, streams
from shoal.runtime.engines import engine
from shoal.runtime.engines.store import DaemonStore

# The numbers in nccl.h.
_OPS = {engine.AVERAGE: 0, engine.SUM: 0, engine.PRODUCT: 1, engine.MAX: 2, engine.MIN: 3}
_DTYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_BYTES = _DTYPES[torch.uint8]
_IN_PROGRESS = 7
# System, internal and remote errors. A peer's death can show as any of them: proxy.cc, for one,
# answers a broken socket with the second.
_CONNECTION_ERRORS = (2, 3, 6)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.00002, 0.002
# Seconds that an abort waits for a call to return. One that takes longer needs the abort for that.
_CALL_LIMIT = 1.0


class _Id(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """The start of ncclConfig_t. NCCL reads `size` bytes, and of those what `version` had
    (`parseCommConfig` in its init.cc). Version 2.14 is the first that need not block.
    """

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


_BUFFERS, _PLACE = (c_void_p, c_void_p, c_size_t, c_int), (c_void_p, c_void_p)
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "ncclGetUniqueId": (POINTER(_Id),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, _Id, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclAllReduce": (*_BUFFERS, c_int, *_PLACE),
    "ncclBroadcast": (*_BUFFERS, c_int, *_PLACE),
    "ncclAllGather": (*_BUFFERS, *_PLACE),
}


class NcclEngine(engine.Engine):
    """For the current GPU. No call blocks inside NCCL, so an abort can end any wait."""

    def __init__(self, store: DaemonStore, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._communicator = c_void_p()
        self._is_aborted = False
        # An abort frees the communicator, and so must not overlap another call.
        self._turn = threading.Lock()
        identity = _Id()
        try:
            self._nccl = _library()
            if rank == 0:
                self._require_success(self._nccl.ncclGetUniqueId(pointer(identity)))
                store.set("id", bytes(identity))
            identity = _Id.from_buffer_copy(store.get("id"))
        finally:
            store.close()
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, version=2_14_00, blocking=0)
        self._require_success(
            self._nccl.ncclCommInitRankConfig(
                pointer(self._communicator), size, identity, rank, pointer(config)
            )
        )
        self._is_connected = False

    def allreduce(self, tensor: Tensor, op: int) -> None:
        how = (tensor.numel(), _DTYPES[tensor.dtype], _OPS[op])
        self._launch(self._nccl.ncclAllReduce, tensor, 0, *how)

    def allgather(self, tensor: Tensor) -> None:
        share = tensor.nbytes // self.size
        self._launch(self._nccl.ncclAllGather, tensor, self.rank * share, share, _BYTES)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._launch(self._nccl.ncclBroadcast, tensor, 0, tensor.nbytes, _BYTES, root)

    def check(self) -> None:
        if self._turn.acquire(blocking=False):  # Otherwise a call is looking.
            try:
                self._is_busy()
            finally:
                self._turn.release()

    def close(self) -> None:
        """ncclCommDestroy would wait for ranks that may be gone."""
        self.abort()

    def abort(self) -> None:
        was_aborted, self._is_aborted = self._is_aborted, True
        if not was_aborted:
            has_turn = self._turn.acquire(timeout=_CALL_LIMIT)
            self._nccl.ncclCommAbort(self._communicator)
            if has_turn:
                self._turn.release()

    def _launch(self, function: Any, tensor: Tensor, offset: int, *how: int) -> None:
        with self._turn:
            if not self._is_connected:
                self._wait()
                self._is_connected = True
            self._require_no_abort()
            address, stream = tensor.data_ptr(), streams.current_handle(tensor.device)
            status = function(address + offset, address, *how, self._communicator, stream)
            # Until this is over, the kernel may not be on the stream yet.
            if self._require_success(status) == _IN_PROGRESS:
                self._wait()

    def _wait(self) -> None:
        pause = _SHORTEST_PAUSE
        while self._is_busy():
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE)

    def _is_busy(self) -> bool:
        self._require_no_abort()
        status = c_int()
        self._require_success(self._nccl.ncclCommGetAsyncError(self._communicator, pointer(status)))
        return self._require_success(status.value) == _IN_PROGRESS

    def _require_no_abort(self) -> None:
        if self._is_aborted:
            raise PeerLost("NCCL has been aborted")

    def _require_success(self, status: int) -> int:
        if status in (0, _IN_PROGRESS):
            return status
        parts = self._nccl.ncclGetErrorString(status), self._nccl.ncclGetLastError(None)
        text = b": ".join([b"NCCL", *filter(None, parts)]).decode(errors="replace")
        raise (ConnectionError if status in _CONNECTION_ERRORS else RuntimeError)(text)


@functools.cache
def _library() -> Any:
    try:
        library = gpus.nccl_library()
    except OSError as error:
        raise RuntimeError(
            f"cannot load NCCL ({error}). Install torch from PyPI or conda-forge, or set "
            "SHOAL_OPS_ON_CPU=1 to send CUDA tensors through host memory"
        ) from None
    for name, arguments in _ARGUMENTS.items():
        getattr(library, name).argtypes = arguments
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library
