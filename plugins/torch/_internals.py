"""What Shoal uses of torch that torch does not promise. Look here first when torch changes.

These uses cannot be wrapped, and stay where they are:
- `_backend/` and `shoal._torch_backend` implement a process group, and mend
  DistributedDataParallel after a resize. Both are c10d's internals throughout. They wrap
  `_new_process_group_helper` and DTensor's `mesh_scatter`, and open the profiler's spans.
- `elastic/` takes DTensor's and FSDP's shards apart, and reads modules' tables of buffers. Its
  `_meshes` and `_fsdp` rewrite their attributes and caches, on the releases that `_meshes` names.
- SyncBatchNorm extends `_BatchNorm`, by which the samplers also know batch-norm layers.
- The optimizers define `_step_supports_amp_scaling`, which GradScaler reads.
- `shoal.runtime.engines` cannot import this. It sets the private options of Gloo's groups,
  takes the stores from `torch._C`, and aborts sends and receives through their C++ symbols.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# Unlike `torch.compiler.disable`, this imports the compiler only when the function is called.
never_compiled = _disable_dynamo
# The number of the backward pass that is running on this thread, or -1.
current_backward_id = torch._C._current_graph_task_id
# It goes up with every write in place, except those through `data`.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# Without this interface, which older versions lack, a tensor that requires grad cannot be exported.
EXPORTS_ANY_TENSOR = (
    type(getattr(Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"
)


def is_in_backward() -> bool:
    return current_backward_id() != -1


def swap_memory(first: Any, second: torch.UntypedStorage) -> None:
    first._swap_data_ptr_(second)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def uncoalesced_entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    return sparse._indices(), sparse._values()


def is_constructed(module: nn.Module) -> bool:
    return "_parameters" in vars(module)


def has_forward_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._forward_hooks.values()


def add_step_post_hook_once(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    # A class that wraps another optimizer often skips `Optimizer.__init__`.
    for table in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        vars(optimizer).setdefault(table, OrderedDict())
    if hook not in optimizer._optimizer_step_post_hooks.values():
        optimizer.register_step_post_hook(hook)


def runs_step_hooks(step: Callable[..., Any]) -> Any:
    """Tells torch not to wrap this `step`, which sees to the optimizer's step hooks itself."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


with_step_hooks = Optimizer.profile_hook_step


def without_step_hooks(step: Any) -> Any:
    return step.__wrapped__


def note_step(optimizer: Optimizer) -> None:
    """A scheduler warns unless it finds this on the optimizer that it was made for."""
    vars(optimizer)["_opt_called"] = True


class _StandIn:
    # Parameter bytes per stage, at torch's own default. Smaller stages leave less to fuse.
    bucket_bytes_cap = 25 << 20


def split_compiled_backward() -> None:
    """Lets gradient hooks run during a compiled backward pass, not just after it.

    torch.compile turns a model's backward into one step that yields all gradients at its end. It
    splits that into stages only while a DistributedDataParallel module is active, and has no public
    way to ask for the same. So a stand-in takes that module's place. Setting
    `torch._dynamo.config.optimize_ddp = False` turns the splitting off, as it does for that class.
    """
    if getattr(DistributedDataParallel, "_active_ddp_module", True) is None:
        DistributedDataParallel._active_ddp_module = _StandIn()  # type: ignore[assignment]
