"""A node that is slow to start is not a lost node."""

import importlib.util
import subprocess
from pathlib import Path

from support.ranks import logical_nodes

# Wraps the real torch in libraries that outlast the heartbeat timeout, as on a cold disk.
SLOW_TORCH = """
import ctypes, pathlib, sys
here = pathlib.Path(__file__).parent
ctypes.CDLL(str(here / "lib/libtorch.so"))
(here / "was loaded").touch()
sys.path.remove(str(here.parent))
del sys.modules["torch"]
import torch
"""
DELAYS = {"libtorch_global_deps.so": 0, "libtorch.so": 7}


def test_heartbeats_go_on_while_a_daemon_loads_torch(jobs):
    real, slow = Path(importlib.util.find_spec("torch").origin).parent, jobs.folder / "slow/torch"
    (slow / "lib").mkdir(parents=True)
    (slow / "__init__.py").write_text(SLOW_TORCH)
    for name, seconds in DELAYS.items():
        linking = [f"-Wl,--no-as-needed,-rpath,{real / 'lib'}", real / "lib" / name]
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-o", slow / "lib" / name, *linking, "-xc++", "-"],
            input=f"#include <unistd.h>\nstatic auto left = sleep({seconds});".encode(),
            check=True,
        )
    source = "sh.init(); print('sum', sh.allreduce(np.ones(1), op=sh.Sum))"
    flags = ["--min-np=2", "-H", logical_nodes([1, 1])]
    job = jobs.launch(2, source, *flags, env={"PYTHONPATH": str(slow.parent)}).succeed()
    assert (slow / "was loaded").exists()
    assert job.stdout.count("sum [2.]") == 2
    assert "silent" not in job.stderr
