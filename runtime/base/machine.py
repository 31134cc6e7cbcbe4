"""What this machine offers a job."""

import ctypes
import math
import os
import resource
import socket
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MFD_CLOEXEC = 1


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    return min([len(os.sched_getaffinity(0)), *cgroup_quotas()])


def cgroup_quotas(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> list[int]:
    """The CPU quotas, in whole cores, of this process's control group and those above it."""
    limits = [
        _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in _control_groups(root, membership, "cpu")
    ]
    limits += [_words(group / "cpu.max") for group in _control_groups(root, membership)]
    return [
        math.ceil(int(limit[0]) / int(limit[1]))
        for limit in limits
        if len(limit) == 2 and limit[0].isdigit()
    ]


def available_memory(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The bytes that can still be used, within the machine's and every container's limit."""
    # The file with the limit, and the statistics that count what cannot be reclaimed.
    groups = [
        (each, "memory.limit_in_bytes", ("total_rss", "total_shmem"))
        for each in _control_groups(root, membership, "memory")
    ]
    groups += [
        (each, "memory.max", ("anon", "shmem")) for each in _control_groups(root, membership)
    ]
    room = [psutil.virtual_memory().available]
    for group, file, used in groups:
        if (limit := "".join(_words(group / file))).isdigit():
            words = _words(group / "memory.stat")
            statistics = dict(zip(words[::2], words[1::2], strict=False))
            room.append(int(limit) - sum(int(statistics.get(name, 0)) for name in used))
    return max(0, min(room))


def _control_groups(root: Path, membership: Path, controller: str = "") -> list[Path]:
    """Ours and those above it. Version 1 has a tree for each controller, and version 2 just one."""
    own = Path()
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    # In a container the top may be our own group, and the levels below it are then missing.
    return [root / controller / level for level in (own, *own.parents)]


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


def memory_file(name: str) -> int:
    """The descriptor of an empty file in memory, which programs that we start do not inherit."""
    # conda-forge builds Python against a glibc so old that the os module is left without this.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot create shared memory: {os.strerror(code)}")
    return descriptor


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def allow_descriptors(workers: int, nodes: int) -> None:
    """Raises this process's limit on open files to what it needs for so many, if it may."""
    count = 8 * workers + 6 * nodes + 128
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
