"""Tensors "on the GPU" are host tensors whose storage says so. Their operations go to a stream.

An operation that must wait returns NaNs at once, and fills in its result when its turn comes.
"""

import importlib
import sys
import threading
import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from devices.simulated import streams
from shoal.runtime import _core

aten, _Base, _HOST = torch.ops.aten, torch._C.TensorBase, torch.device("cpu")
# These read no data.
_WITHOUT_DATA = {aten._unsafe_view, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_WITHOUT_DATA |= {aten.set_, aten.is_same_size, aten.is_pinned, aten.is_set_to}
# These need their inputs now. A GPU would take the seed at once, and draw later.
_BLOCKING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_BLOCKING |= {torch.Tag.nondeterministic_seeded}
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
_local = threading.local()


class Memory:
    """In bytes."""

    allocated = peak = 0
    # What has been copied between the host and the GPU, and how much of it the host waited for.
    crossed = awaited = 0
    pinned = {}  # noqa: RUF012


def gpu_of(tensor):
    if _Base.layout.__get__(tensor) is not torch.strided:
        return None
    if hasattr(tensor, "_local_tensor"):
        return gpu_of(tensor._local_tensor)
    return getattr(tensor.untyped_storage(), "gpu", None)


def last_addressed():
    """The tensor whose `data_ptr` this thread last asked for."""
    return _local.addressed


def _place(tensor, gpu):
    if tensor.layout is torch.strided and gpu_of(tensor) is None and not tensor.is_meta:
        storage = tensor.untyped_storage()
        storage.gpu = gpu
        streams.contexts.add(gpu)
        _count(storage.nbytes())
        weakref.finalize(storage, _count, -storage.nbytes())
    return tensor


def _count(size):
    Memory.allocated += size
    Memory.peak = max(Memory.peak, Memory.allocated)


def _is_pinned(tensor, device=None):
    start = _Base.data_ptr(tensor)
    is_registered = any(at <= start < at + size for at, size in Memory.pinned.items())
    return is_registered or hasattr(tensor.untyped_storage(), "is_page_locked")


def _tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _written_by(operation, args, kwargs):
    arguments = operation._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


class _Gpu(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(hasattr(each, "_local_tensor") or hasattr(each, "elem") for each in types):
            return NotImplemented
        kwargs, inputs = dict(kwargs or {}), _tensors_in(args, kwargs)
        gpu = next((index for index in map(gpu_of, inputs) if index is not None), None)
        if (device := kwargs.get("device")) and device.type == "cuda":
            gpu, kwargs["device"] = streams.index_of(device), _HOST
        if kwargs.get("pin_memory"):
            streams.contexts.add(streams.current_gpu())
            result = operation(*args, **kwargs | {"pin_memory": False})
            result.untyped_storage().is_page_locked = True
            return result
        is_imagined = (device and device.type == "meta") or torch._C._get_dispatch_mode(_FAKE)
        if gpu is None or operation.is_view or is_imagined:
            return operation(*args, **kwargs)
        is_free = operation.overloadpacket in _WITHOUT_DATA or not inputs
        if operation.namespace == "_c10d_functional":  # No kernel, but a call of the backend.
            with self:
                result = operation._op_dk(_COMPOSITE, *args, **kwargs)
        elif is_free or torch.Tag.inplace_view in operation.tags:
            result = operation(*args, **kwargs)
        else:
            _follow_futures(stream := streams.current(gpu), inputs)
            if operation is aten.copy_.default and None in map(gpu_of, args[:2]):
                return _copy_across(stream, *args, **kwargs)
            result = _launch(stream, operation, args, kwargs)
        return tree_map_only(Tensor, lambda each: _place(each, gpu), result)


def _launch(stream, operation, args, kwargs):
    # torch's C++ makes some of its tensors on the host, since that is where it sees the others.
    for each in _tensors_in(_written_by(operation, args, kwargs)):
        _place(each, stream.device_index)
    result = NotImplemented if stream.query() else _queue(stream, operation, args, kwargs)
    if result is NotImplemented:
        stream.synchronize()
        result = operation(*args, **kwargs)
    return result


def _follow_futures(stream, tensors):
    for each in tensors:
        if each.layout is torch.strided and (end := vars(each.untyped_storage()).get("end")):
            stream.wait_event(end)


def _copy_across(stream, target, source, non_blocking=False):
    host = target if gpu_of(target) is None else source
    Memory.crossed += target.nbytes
    if non_blocking and _is_pinned(host):
        own_target, own_source = target.detach(), source.detach()
        stream.put(lambda: own_target.copy_(own_source))
        return target
    Memory.awaited += target.nbytes
    stream.synchronize()
    return aten.copy_(target, source)


def _queue(stream, operation, args, kwargs):
    """Returns the result to be, or NotImplemented if the host must wait."""
    written, returns = _written_by(operation, args, kwargs), operation._schema.returns
    if _BLOCKING.intersection(operation.tags) or (written and len(returns) > 1):
        return NotImplemented
    if any(not each.numel() for each in _tensors_in(written)):
        return NotImplemented
    # The host may change its own tensors, or any tensor's shape, before this runs.
    args, kwargs = tree_map_only(
        Tensor, lambda each: each.clone() if gpu_of(each) is None else each.detach(), (args, kwargs)
    )
    if written:
        stream.put(lambda: operation(*args, **kwargs))
        return written[0] if returns else None
    try:  # A trial gives the shapes. Batch norm writes to its inputs without saying so.
        trial = (
            tree_map_only(Tensor, Tensor.clone, args) if "batch_norm" in str(operation) else args
        )
        result = operation(*trial, **kwargs)
    except (RuntimeError, IndexError):
        return NotImplemented
    outputs = [each.detach() for each in _tensors_in(result)]
    if not outputs or any(each.layout is not torch.strided for each in outputs):
        return NotImplemented
    for each in outputs:
        each.fill_(float("nan") if each.is_floating_point() else 0)

    def run():
        for output, value in zip(outputs, _tensors_in(operation(*args, **kwargs)), strict=True):
            output.copy_(value)

    stream.put(run)
    return result


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device, dtype):
        context.origin = tensor.device, tensor.dtype
        strides = torch.empty_like(tensor, device="meta").stride()
        return torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device).copy_(tensor)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.origin), None, None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    dtype, gpu = dtype or tensor.dtype, gpu_of(tensor)
    wanted = streams.index_of(device) if device and device.type == "cuda" else None
    if device is None or (wanted == gpu and device.type != "meta" and not tensor.is_meta):
        return _Base.to(tensor, dtype, copy=copy, memory_format=layout or torch.preserve_format)
    if device.type == "meta" or tensor.is_meta:
        return _Base.to(tensor, device, dtype, copy=copy)
    return _Move.apply(tensor, device, dtype)


def _device(tensor):
    gpu = gpu_of(tensor)
    return _Base.device.__get__(tensor) if gpu is None else torch.device("cuda", gpu)


def _data_ptr(tensor):
    _local.addressed = weakref.ref(tensor)
    return _Base.data_ptr(tensor)


def _numpy(tensor, **options):
    if tensor.is_cuda:
        raise TypeError("can't convert cuda tensor to numpy. Use Tensor.cpu() first")
    with torch._C._DisableTorchDispatch():
        return _Base.numpy(tensor, **options)


def _new_empty(tensor, *size, device=None, dtype=None):
    return torch.empty(*size, dtype=dtype or tensor.dtype, device=device or tensor.device)


def _from_data(make):
    def made(data, *args, device=None, requires_grad=False, **options):
        result = make(data, *args, **options)
        result = result.to(device) if device is not None else result
        return result.requires_grad_() if requires_grad else result

    return made


def _resize_storage(storage, size):
    """FSDP frees a storage that queued work still needs, which the allocator makes safe."""
    if hasattr(storage, "gpu"):
        streams.synchronize(storage.gpu)
    return torch._C.StorageBase.resize_(storage, size)


def _run_with_gpu(thread, start=threading.Thread._bootstrap_inner):
    if hasattr(thread, "is_the_gpu"):
        return start(thread)
    torch._C._push_on_torch_dispatch_stack(_Gpu())
    return start(thread)


def install():
    Tensor.device = property(_device)
    Tensor.is_cuda = property(lambda tensor: gpu_of(tensor) is not None)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.numpy, Tensor.new_empty = _to, _numpy, _new_empty
    Tensor.cpu = lambda tensor: tensor.to("cpu")
    Tensor.cuda = lambda tensor, device=None, **_: tensor.to(streams.current(device).device)
    Tensor.tolist = lambda tensor: _Base.tolist(tensor.detach().cpu())
    Tensor.data_ptr, Tensor.is_pinned = _data_ptr, _is_pinned
    Tensor.pin_memory = lambda tensor: torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    Tensor.record_stream = lambda tensor, stream: None
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    torch.UntypedStorage.resize_ = _resize_storage
    # The core asks DLPack, which would say "cuda".
    is_plain = _core.is_plain_and_real
    _core.is_plain_and_real = lambda tensor: not tensor.is_cuda and is_plain(tensor)
    importlib.import_module("shoal.torch")
    for module in [each for name, each in sys.modules.items() if name.startswith("shoal.")]:
        for name, value in list(vars(module).items()):
            if type(value) is _core.Shortcut:
                setattr(module, name, _only_on_the_host(value))
    threading.Thread._bootstrap_inner = _run_with_gpu
    torch._C._push_on_torch_dispatch_stack(_Gpu())


def _only_on_the_host(shortcut):
    def call(tensor, *rest, **named):
        is_on_gpu = getattr(tensor, "is_cuda", False)
        return (shortcut.__wrapped__ if is_on_gpu else shortcut)(tensor, *rest, **named)

    return call
