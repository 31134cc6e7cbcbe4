"""Real jobs, started as a user starts them."""

import contextlib
import os
import secrets
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parents[2]
# On a crowded machine, a few imports of torch take a minute.
TIMEOUT = 120

# Scripts use the NumPy plugin unless they test torch, since it imports ten times faster.
FAR_LINKS = {"PYTHONPATH": str(CHECKOUT / "tests/support/far_links")}

PRELUDE = """\
import os, signal, subprocess, sys, time
import numpy as np
import shoal.numpy as sh
rank = int(os.environ.get("RANK", 0))
"""


def wait_until(condition, what, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"timed out waiting for {what() if callable(what) else what}"
        )
        time.sleep(0.01)
    return result


class Job:
    """Every process of the job inherits a marker variable, by which leftovers are found."""

    def __init__(self, command, folder, env=None, **popen):
        self.marker = secrets.token_hex(8)
        self._files = {name: folder / f"{self.marker}.{name}" for name in ("stdout", "stderr")}
        self.env = {**os.environ, "TEST_JOB": self.marker, **(env or {})}
        self.env = {name: value for name, value in self.env.items() if value is not None}
        with self._files["stdout"].open("wb") as out, self._files["stderr"].open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | popen
            self.process = subprocess.Popen(
                command, cwd=folder, env=self.env, start_new_session=True, **streams
            )

    @property
    def raw_stdout(self):
        return self._files["stdout"].read_bytes()

    @property
    def stdout(self):
        return self.raw_stdout.decode(errors="replace")

    @property
    def stderr(self):
        return self._files["stderr"].read_text(errors="replace")

    @property
    def report(self):
        """What the launcher says last, about how the job ended."""
        return ("\n" + self.stderr).rpartition("\nshoal: ")[2]

    def lines(self, rank):
        prefix = f"[{rank}]<stdout>:"
        return [line[len(prefix) :] for line in self.stdout.split("\n") if line.startswith(prefix)]

    def wait_for(self, text, count=1):
        wait_until(
            lambda: (self.stdout + self.stderr).count(text) >= count,
            lambda: f"{text!r} in:\n{self.stdout}{self.stderr}",
        )

    def wait(self, timeout=TIMEOUT):
        return self.process.wait(timeout)

    def succeed(self, timeout=TIMEOUT):
        assert self.wait(timeout) == 0, self.stderr
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self.marker:
                    found.append(process)
        return found

    def worker(self, rank):
        return next(p for p in self.processes() if p.environ().get("SHOAL_RANK") == str(rank))

    def wait_until_gone(self):
        wait_until(lambda: not self.processes(), lambda: f"the end of {self.processes()}", 20)

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait(TIMEOUT)


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def script(self, source):
        path = self.folder / f"script_{secrets.token_hex(4)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source))
        return str(path)

    def start(self, *command, **options):
        self._started.append(Job([*map(os.fsdecode, command)], self.folder, **options))
        return self._started[-1]

    def launch(self, ranks, source, *flags, **options):
        script = self.script(source)
        return self.start("launch", "-np", str(ranks), *flags, sys.executable, script, **options)

    def clean_up(self):
        left = [process for job in self._started for process in job.processes()]
        for job in self._started:
            job.kill()
        assert not left
