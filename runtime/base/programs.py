"""What both the launcher and the daemon must know of a job's command and variables."""

import importlib.resources
import os
import re
import sys
from collections.abc import Mapping, Sequence

from shoal.runtime.base.settings import read_settings

# These describe the machine or the login, so each host keeps its own.
_PER_HOST = (
    *(b"HOME", b"USER", b"LOGNAME", b"MAIL", b"SHELL", b"HOSTNAME", b"OLDPWD", b"DISPLAY"),
    *(b"TMPDIR", b"XAUTHORITY", b"KRB5CCNAME", b"DBUS_SESSION_BUS_ADDRESS"),
    *(b"ROCR_VISIBLE_DEVICES", b"GPU_DEVICE_ORDINAL"),
)
_PER_HOST_PREFIXES = (b"SSH_", b"XDG_SESSION", b"XDG_RUNTIME", b"BASH_FUNC_", b"SLURM")


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the user's files, such as a random.py, from shadowing Shoal's imports."""
    return [sys.executable, "-P", "-m", module, *arguments]


LAUNCH = module_command("shoal.launcher", "launch")


def travels(name: bytes) -> bool:
    """Whether one of the launcher's variables holds on other machines too."""
    return not (
        name in _PER_HOST
        or name.startswith(_PER_HOST_PREFIXES)
        or name.endswith(b"CUDA_VISIBLE_DEVICES")
    )


def compat_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What `--compat` adds: a folder in which `horovod` and `bluefog` are found."""
    if not read_settings(environment).compat:
        return {}
    folders = [str(importlib.resources.files("shoal") / "_compat"), environment.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(program)))


def split_python_command(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The interpreter with its options, and then a script, `-m` or `-c` with the rest."""
    count = 1
    while count < len(command) and re.fullmatch(r"-[WX].*|-[bBdEIOPqsSuv]+", command[count]):
        count += 2 if command[count] in ("-W", "-X") else 1
    rest = list(command[count:])
    has_target = rest and (len(rest) > 1 if rest[0] in ("-m", "-c") else rest[0][:1] != "-")
    if not (is_python(command[0]) and has_target):
        raise ValueError("--preload needs a command like 'python train.py' or 'python -m train'")
    return list(command[:count]), rest
