"""Lets gradient hooks run during a compiled backward pass, not just after it.

torch.compile turns a model's backward into one step that yields all gradients at its end. It splits
that into stages only while a DistributedDataParallel module is active, and has no public way to ask
for the same. So a stand-in takes that module's place. Setting
`torch._dynamo.config.optimize_ddp = False` turns the splitting off, as it does for that class.
"""

from torch.nn.parallel import DistributedDataParallel


class _StandIn:
    # Parameter bytes per stage, at torch's own default. Smaller stages leave less to fuse.
    bucket_bytes_cap = 25 << 20


def split_compiled_backward() -> None:
    if getattr(DistributedDataParallel, "_active_ddp_module", True) is None:
        DistributedDataParallel._active_ddp_module = _StandIn()  # type: ignore[assignment]
