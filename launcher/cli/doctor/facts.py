"""What is installed on this machine. It runs on each host, and prints a line of JSON."""

import json
import platform
import subprocess
import sys
from importlib import metadata
from typing import Any

from shoal.launcher.hosts import mpirun
from shoal.runtime import _core
from shoal.runtime.base.machine import usable_cores, visible_gpus

MARK = "shoal facts: "
_ASK_TORCH = (
    "import json, torch, torch.distributed as d\n"
    "print(json.dumps([torch.__version__, d.is_gloo_available(), d.is_nccl_available()]))"
)


def gather() -> dict[str, Any]:
    """Asks a subprocess about torch, which the launcher does not import."""
    answer = subprocess.run(
        [sys.executable, "-P", "-c", _ASK_TORCH], capture_output=True, check=False
    )
    is_usable = answer.returncode == 0
    torch, gloo, nccl = (
        json.loads(answer.stdout.splitlines()[-1]) if is_usable else (None, False, False)
    )
    return {
        "shoal": metadata.version("shoal"),
        "python": platform.python_version(),
        "torch": torch,
        "engines": {"Gloo": gloo, "MPI": not mpirun.why_unavailable(), "NCCL": nccl},
        "kernels": _core.INSTRUCTION_SET,
        "cores": usable_cores(),
        "gpus": visible_gpus(),
    }


if __name__ == "__main__":
    print(MARK + json.dumps(gather()))
