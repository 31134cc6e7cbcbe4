"""The two backends side by side, in a job that many tests share."""

import functools
import os

import torch.distributed as dist


@functools.cache
def backends():
    """Shoal's group is the default one."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("shoal")
    return dist.group.WORLD, dist.new_group(backend="gloo")
