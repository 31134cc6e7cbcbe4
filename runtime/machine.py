"""What this machine offers a job."""

import ctypes
import math
import os
import socket
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def cgroup_quotas(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control group and those above it."""
    limits = [_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")]
    for entry in _words(membership):
        if entry.startswith("0::/"):
            group = Path(entry.removeprefix("0::/"))
            limits += [_words(root / level / "cpu.max") for level in (group, *group.parents)]
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdigit()
    ]


def machine_id() -> str:
    """The same in all containers and network namespaces that share a kernel."""
    return "".join(_words(Path("/proc/sys/kernel/random/boot_id"))) or socket.gethostname()


def visible_gpus() -> int:
    """Asks the CUDA driver, which honours CUDA_VISIBLE_DEVICES and needs no framework."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
