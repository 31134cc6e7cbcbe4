"""Starts the jobs of scripts/gpu-check and of these tests, and reads what their workers report."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.runtime.base.programs import LAUNCH
from support.jobs import CHECKOUT, Job


class Run:
    """A job that has ended, or has been killed at the limit. Its files stay in `self.folder`."""

    def __init__(self, folder, launcher, module, options, *, simulates=True, limit=150):
        self.folder = Path(tempfile.mkdtemp(prefix=f"{module}-", dir=folder))
        (self.folder / "reports").touch()
        paths = filter(None, [str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH")])
        env = {
            "PYTHONPATH": os.pathsep.join(paths),
            "SIMULATED_GPU": "1" if simulates else None,
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        }
        command = [*launcher, sys.executable, "-m", f"devices.{module}", json.dumps(options)]
        job = Job(command, self.folder, env)
        try:
            status = job.wait(limit)
            self.failure = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            self.failure = f"no end after {limit:.0f} s"
        finally:
            job.kill()
        self.output = job.stdout + job.stderr

    def reports(self, kind):
        lines = (self.folder / "reports").read_text().splitlines()
        return [each for each in map(json.loads, lines) if each["kind"] == kind]


def launch(ranks, *flags, apart=False, preloaded="torch"):
    """If `apart`, each rank is a logical node."""
    hosts = ["-H", ",".join(f"127.0.0.{1 + node}:1" for node in range(ranks))] if apart else []
    return [*LAUNCH, f"--preload={preloaded}", f"-np={ranks}", *hosts, *flags]
