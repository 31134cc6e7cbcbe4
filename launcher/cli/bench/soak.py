"""Trains on three logical nodes through seeded faults, and checks that they changed nothing."""

import itertools
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from shoal.launcher.cli.bench import outages
from shoal.launcher.cli.bench.training import LAUNCH, Event, Training

_HOSTS = ("127.0.0.1", "127.0.0.2", "127.0.0.3")
# Time for the shares to change, and to begin to change back.
_SLOW_SECONDS = 4
TRAININGS = ("allreduce", "batchnorm", "wide", "alltoall", "gossip", "sharded", "tables")
# How a result is compared with one process's: the figure, its limit, and the complaint.
_SAME_WEIGHTS = ("weight_difference", 1e-9, "the weights differ")
_SAME_ACCURACY = ("accuracy_shortfall", 0.01, "the accuracy is lower")
# What may come and go without a leak: a thread that is ending, a connection, the allocator's slack.
_SLACK = {"threads": 3, "descriptors": 8, "MiB": 64}

RESET, HANG, FLIP, SLOW = "reset a connection", "hang a worker", "flip a bit", "slow a worker"
# Each once, and then the quick ones again. A number is a blackout of so many seconds.
FAULTS: list[str | float] = [
    *("kill rank 0", "kill a daemon", "resize", RESET, "kill in recovery", "SIGTERM a daemon"),
    *("freeze a node", "delist a host", 8, "freeze a worker", 3, HANG, FLIP, SLOW),
    *("kill a worker", "kill in recovery", "resize", RESET) * 3,
    *("kill a worker", "kill rank 0", "kill a worker"),
]
_ORDERLY = ("resize", "SIGTERM a daemon", "delist a host", "join")


class Soak:
    def __init__(self, folder: Path, training: str, seed: int, menu: list[str | float]) -> None:
        # Only replicas can be compared.
        self._menu = [kind for kind in menu if kind != FLIP or training in TRAININGS[:4]]
        # With one rank on each node, the workers' own engines take the large gradients.
        self._slots = 1 if training == "wide" else 2
        self._size = self._slots * len(_HOSTS)
        self._folder = folder
        self._training = training
        self._random = random.Random(seed)
        self._pauses: dict[str, list[float]] = defaultdict(list)
        self._repeated_steps = self._steps_lost_to_outages = 0
        # In the second half one worker and its daemon are spared, so that a leak would show.
        self._spared: Event = {"pid": None, "host": None}

    def run(self, faults: int, seconds: float) -> dict[str, Any]:
        """Through so many faults, or else for so long."""
        self._list(_HOSTS)
        flags = [f"-np={self._size}", "--min-np=1", "--preload=torch", "--network-interface=lo"]
        flags += ["--host-discovery-script", f"cat {shlex.quote(str(self._folder / 'hosts'))}"]
        flags += ["--blacklist-cooldown-range", "0.1", "0.1", "--commit-interval=1"]
        flags += ["--hang-timeout=5"]
        with Training(self._folder, LAUNCH + flags, "chaos.train", self._training) as self._job:
            self._job.wait_for_size(self._size)
            started, kinds, number = time.monotonic(), self._kinds(0 if seconds else faults), 0
            before = None
            while (
                done := (time.monotonic() - started) / seconds if seconds else number / faults
            ) < 1:
                if before is None and done >= 0.5:
                    # A resize takes the last slot of a node, so the first is safe from it.
                    self._spared = [m for m in self._job.members() if m["slot"] == 0][-1]
                    before = self._usage()
                number, kind = number + 1, next(kinds)
                print(f"fault {number} ({done:.0%}): {_name(kind)}", file=sys.stderr)
                time.sleep(self._random.uniform(0, 0.5))
                if kind == SLOW:
                    self._inflict(SLOW)
                    time.sleep(_SLOW_SECONDS)
                elif isinstance(kind, str) and kind != RESET:
                    self._suffer(kind)
                else:
                    self._suffer_outage(kind)
            growth = {n: count - before[n] for n, count in self._usage().items()} if before else {}
            self._job.finish()
            (end,), steps = self._job.events("end"), self._job.events("step")
        epochs = end["epochs"]
        print(f"training the same {epochs} epochs in one process", file=sys.stderr)
        with Training(self._folder, [], "chaos.compare", self._training, epochs) as reference:
            reference.finish(extra_seconds=self._size * (time.monotonic() - started))
            difference = reference.events("comparison")[0]["difference"]
        figure, limit, complaint = _SAME_ACCURACY if self._training == "gossip" else _SAME_WEIGHTS
        checks = {
            complaint: difference <= limit,
            "samples were skipped or repeated": end["misused"] == 0,
            "a drain or join repeated steps": self._repeated_steps == 0,
            **{f"{name} grew": growth[name] <= _SLACK[name] for name in growth},
        }
        return {
            "faults": number,
            "ranks": self._size,
            "epochs": epochs,
            "steps": steps[-1]["step"],
            figure: difference,
            "misused_samples": end["misused"],
            "steps_repeated_by_drains_and_joins": self._repeated_steps,
            "steps_repeated_by_outages": self._steps_lost_to_outages,
            "growth": growth,
            "pauses": dict(self._pauses),
            "problems": [problem for problem, is_fine in checks.items() if not is_fine],
        }

    def _kinds(self, count: int) -> Iterator[str | float]:
        while True:
            kinds = list(itertools.islice(itertools.cycle(self._menu), count or len(self._menu)))
            self._random.shuffle(kinds)
            yield from kinds

    def _suffer(self, kind: str) -> None:
        """Returns once the job is whole again."""
        job, began = self._job, time.monotonic()
        generation = job.members()[0]["generation"]
        killed = self._inflict(kind)
        self._note(kind, generation, began)
        job.wait_until(lambda: not killed & {each["pid"] for each in job.members()}, "their loss")
        self._list(_HOSTS)
        if kind == "resize":
            self._resize(self._size)
        while (last := job.events("step")[-1])["size"] < self._size:
            self._note("join", last["generation"], began)

    def _suffer_outage(self, kind: str | float) -> None:
        """A blackout's pause is counted from its end."""
        job = self._job
        first, workers = len(job.events("step")), {each["pid"] for each in job.members()}
        if isinstance(kind, str):
            began = time.monotonic()
            outages.reset_a_connection(job, self._random)
        else:
            outages.black_out(kind)
            began = time.monotonic()
        self._pauses[_name(kind)].append(outages.pause_since(job, began))
        steps = [each["step"] for each in job.events("step")[first - 1 :]]
        self._steps_lost_to_outages += len(steps) - len(set(steps))
        job.wait_until(lambda: len(m := job.members()) == m[0]["size"], "every member")
        if workers != {each["pid"] for each in job.members()}:
            raise job.failure(f"workers were lost after: {_name(kind)}")

    def _inflict(self, kind: str) -> set[int]:
        """Returns the processes that it has doomed."""
        members, choices = self._job.members(), self._random
        workers = [each["pid"] for each in members if each["pid"] != self._spared["pid"]]
        node = choices.choice([each for each in members if each["host"] != self._spared["host"]])
        siblings = [each["pid"] for each in members if each["host"] == node["host"]]
        number, victims = {
            "kill rank 0": (signal.SIGKILL, workers[:1]),
            "kill a worker": (signal.SIGKILL, choices.sample(workers, 1)),
            "kill in recovery": (signal.SIGKILL, choices.sample(workers, 2)),
            "kill a daemon": (signal.SIGKILL, [node["daemon"]]),
            "SIGTERM a daemon": (signal.SIGTERM, [node["daemon"]]),
            "freeze a worker": (signal.SIGSTOP, choices.sample(workers, 1)),
            HANG: (signal.SIGUSR1, choices.sample(workers, 1)),
            FLIP: (signal.SIGUSR2, choices.sample(workers, 1)),
            SLOW: (signal.SIGRTMIN, choices.sample(workers, 1)),
            "freeze a node": (signal.SIGSTOP, [node["daemon"], *siblings]),
        }.get(kind, (0, []))
        for pid in victims:
            os.kill(pid, number)
            time.sleep(choices.uniform(0, 0.15) * (kind == "kill in recovery"))
        if kind == "delist a host":
            self._list([host for host in _HOSTS if host != node["host"]])
        elif kind == "resize":
            self._resize(self._size - 1)
        return set() if kind == FLIP else set(victims)

    def _note(self, kind: str, generation: int, began: float) -> None:
        first = self._job.first_step_after(generation)
        if kind in _ORDERLY:
            steps = reversed(self._job.events("step"))
            last = next(step for step in steps if step["generation"] <= generation)
            began = last["time"]
            self._repeated_steps += last["step"] + 1 - first["step"]
        self._pauses[kind].append(first["time"] - began)
        self._job.wait_until(lambda: len(m := self._job.members()) == m[0]["size"], "every member")

    def _list(self, hosts: list[str] | tuple[str, ...]) -> None:
        draft = self._folder / "hosts.new"
        draft.write_text("".join(f"{host}:{self._slots}\n" for host in hosts))
        draft.replace(self._folder / "hosts")

    def _resize(self, size: int) -> None:
        command = [*LAUNCH[:-1], "resize", str(size), f"--job={self._job.process.pid}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def _usage(self) -> dict[str, int]:
        """Of the launcher, and the spared worker and daemon. The least of a few looks."""
        pids = (self._job.process.pid, self._spared["pid"], self._spared["daemon"])
        processes, looks = [psutil.Process(pid) for pid in pids], []
        for _ in range(10):
            threads = sum(each.num_threads() for each in processes)
            descriptors = sum(each.num_fds() for each in processes)
            looks.append((threads, descriptors, sum(e.memory_info().rss for e in processes) >> 20))
            time.sleep(0.05)
        return dict(zip(_SLACK, map(min, zip(*looks, strict=True)), strict=True))


def _name(kind: str | float) -> str:
    return kind if isinstance(kind, str) else f"blackout of {kind:g} s"
