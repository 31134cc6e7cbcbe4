"""Each stream is a thread that runs its work in order. An idle one runs it at once."""

import functools
import queue
import threading
import time

import torch

_local = threading.local()
by_handle = {}
# The GPUs on which this process has made a context, which takes memory there.
contexts = set()
_error = None


def current_gpu():
    return getattr(_local, "gpu", 0)


def index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_gpu() if index is None else index


def set_gpu(device):
    _local.gpu = index_of(device)


def current(device=None):
    index = index_of(device)
    return vars(_local).get(index) or default(index)


def set_current(stream):
    vars(_local)[stream.device_index] = stream


@functools.cache
def default(index):
    return Stream(index)


def require_health():
    if _error:
        raise RuntimeError(f"CUDA error: {_error}")


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = id(self)
        by_handle[id(self)] = self
        self._work = queue.SimpleQueue()
        self._changed = threading.Condition()
        self.queued = self.done = 0
        thread = threading.Thread(target=self._serve, daemon=True)
        thread.is_the_gpu = True
        thread.start()

    def put(self, work):
        require_health()
        contexts.add(self.device_index)
        with self._changed:
            self.queued += 1
            self._work.put(work)

    def reach(self, count):
        with self._changed:
            self._changed.wait_for(lambda: self.done >= count)

    def is_capturing(self):
        return False

    def query(self):
        require_health()
        return self.done == self.queued

    def synchronize(self):
        self.reach(self.queued)
        require_health()

    def wait_event(self, event):
        if not event.query() and event.stream is not self:
            self.put(functools.partial(event.stream.reach, event.count))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def _serve(self):
        global _error
        with torch.inference_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
            while True:
                try:
                    self._work.get()()
                except Exception as error:
                    _error = _error or repr(error)
                with self._changed:
                    self.done += 1
                    self._changed.notify_all()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.stream, self._is_timed = None, enable_timing

    def record(self, stream=None):
        self.stream = stream or current()
        contexts.add(self.stream.device_index)
        if self._is_timed:
            self._note_time() if self.stream.query() else self.stream.put(self._note_time)
        self.count = self.stream.queued

    def query(self):
        require_health()
        return self.stream is None or self.stream.done >= self.count

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def synchronize(self):
        if self.stream:
            self.stream.reach(self.count)
        require_health()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def _note_time(self):
        self._time = time.perf_counter()


def synchronize(device=None):
    for stream in list(by_handle.values()):
        if stream.device_index == index_of(device):
            stream.synchronize()


def delay(seconds):
    """Puts a slow kernel on the current stream."""
    current().put(functools.partial(time.sleep, seconds))


def hold(device):
    """Puts a kernel on the current stream that lasts until the result is called."""
    released = threading.Event()
    current(device).put(released.wait)
    return released.set


def fail(device):
    """Puts a kernel on the current stream after which all use of the GPU raises."""

    def kernel():
        raise MemoryError("an illegal memory access was encountered")

    current(device).put(kernel)
