"""Runs the digits training under a launcher, and follows its events."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shoal.launcher.cli.bench.runner import BenchmarkError
from shoal.runtime.base.programs import LAUNCH as LAUNCH
from shoal.runtime.base.programs import module_command

T = TypeVar("T")
Event = dict[str, Any]

_PATIENCE = 600.0


def torchrun(ranks: int, restarts: int = 1000) -> list[str]:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--no-python"]
    return module_command("torch.distributed.run", *flags, f"--max-restarts={restarts}")


@contextlib.contextmanager
def workspace(dtype: str) -> Iterator[Path]:
    """A folder with the data in it, which spares each worker the import of scikit-learn."""
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as name:
        with Training(Path(name), [], "digits.prepare", dtype) as preparing:
            preparing.finish()
        yield Path(name)


class Training:
    def __init__(self, folder: Path, launcher: list[str], mode: str, *arguments: object) -> None:
        """`mode` is a module of the benchmarks' workers, and a function in it."""
        module, function = mode.split(".")
        worker = module_command(f"shoal._bench.{module}", function)
        for name in ("events", "stop", "checkpoint.pt"):
            (folder / name).unlink(missing_ok=True)
        self._folder = folder
        self._file = (folder / "events").open("a+b")
        self._unread = b""
        self._events: dict[str, list[Event]] = {}
        self.started = time.monotonic()
        with (folder / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [*launcher, *worker, folder, *map(str, arguments)],
                env=dict(os.environ) | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def __enter__(self) -> "Training":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self._file.close()

    def events(self, kind: str) -> list[Event]:
        *lines, self._unread = (self._unread + self._file.read()).split(b"\n")
        for event in map(json.loads, lines):
            self._events.setdefault(event["kind"], []).append(event)
        return self._events.get(kind, [])

    def members(self) -> list[Event]:
        """Of the newest generation that has taken a step, by rank."""
        generation = self.events("step")[-1]["generation"]
        members = [each for each in self.events("member") if each["generation"] == generation]
        return sorted(members, key=lambda member: member["rank"])

    def wait_for_size(self, size: int, after: int = 0) -> None:
        """Until a generation above `after` has stepped with that many ranks."""

        def has_stepped() -> bool:
            last = self.events("step")[-1:]
            return any(each["size"] == size and each["generation"] > after for each in last)

        self.wait_until(has_stepped, f"a step on {size} ranks")

    def first_step_after(self, generation: int) -> Event:
        def is_later(step: Event) -> bool:
            return bool(step["generation"] > generation)

        self.wait_until(lambda: any(map(is_later, self.events("step")[-1:])), "the next step")
        return next(filter(is_later, self.events("step")))

    def wait_until(self, find: Callable[[], T | None], what: str) -> T:
        deadline = time.monotonic() + _PATIENCE / 5
        while not (found := find()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"there was no sign of {what}")
            time.sleep(0.02)
        return found

    def finish(self, extra_seconds: float = 0) -> None:
        (self._folder / "stop").touch()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_PATIENCE + extra_seconds)
        if self.process.returncode != 0:
            raise self.failure(f"the job's status is {self.process.returncode}")

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def failure(self, reason: str) -> BenchmarkError:
        lines = self.output().splitlines()
        return BenchmarkError("\n".join([f"{reason}. Its last output:", *lines[-60:]]))
