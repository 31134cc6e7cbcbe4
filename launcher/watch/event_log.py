"""What happens to a job, in JSON Lines. docs/watching.md describes the format."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import msgspec

from shoal.launcher.watch.survey import Survey

FORMAT_VERSION = 1
_START = b'{"event":'


class EventLog:
    """Each run adds to the file. A line is one write, so a kill leaves the earlier ones whole."""

    def __init__(self, path: Path, command: list[str]) -> None:
        self._path = path
        self._sampled_at = 0.0
        self._has_failed = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            size = os.fstat(self._descriptor).st_size
            if size and not _START.startswith(os.pread(self._descriptor, len(_START), 0)):
                raise ValueError(f"--event-log {path} exists, and is not an event log")
            if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
                os.write(self._descriptor, b"\n")
        except OSError as error:
            raise ValueError(f"cannot write --event-log {path}: {error.strerror}") from None
        self.write("start", format_version=FORMAT_VERSION, command=command)

    def write(self, event: str, **facts: Any) -> None:
        line = json.dumps({"event": event, "time": round(time.time(), 4), **facts}) + "\n"
        try:
            os.write(self._descriptor, line.encode())
        except OSError as error:
            if not self._has_failed:
                print(f"shoal: cannot write {self._path}: {error.strerror}", file=sys.stderr)
            self._has_failed = True

    def write_sample(self, survey: Survey, sent_bytes: int, least_gap: float) -> None:
        if time.monotonic() < self._sampled_at + least_gap:
            return
        self._sampled_at = time.monotonic()
        rates = ("steps_per_second", "cpu", "waiting")
        ranks = [
            {"rank": each.rank, "host": each.host, "memory_bytes": each.memory_bytes}
            | {name: round(getattr(each, name), 3) for name in rates}
            for each in survey.ranks
        ]
        self.write("sample", ranks=ranks, sent_bytes=sent_bytes)


class _Event(msgspec.Struct, tag_field="event"):
    time: float


class Start(_Event, tag="start"):
    format_version: int
    command: list[str] = []


class Generation(_Event, tag="generation"):
    number: int
    size: int
    nodes: int


class Fault(_Event, tag="fault"):
    host: str
    reason: str
    silence: float


class Recovery(_Event, tag="recovery"):
    cause: str
    size: int
    regroup: float
    transfer: float
    restore: float
    rolled_back: float
    drained: str = ""


class Snapshot(_Event, tag="snapshot"):
    sequence: int
    step: int | None
    location: str
    age: float


class RankSample(msgspec.Struct):
    rank: int
    host: str
    steps_per_second: float
    cpu: float
    waiting: float
    memory_bytes: int


class Sample(_Event, tag="sample"):
    ranks: list[RankSample]
    sent_bytes: int | None = None


class End(_Event, tag="end"):
    status: int
    reason: str


Event = Start | Generation | Fault | Recovery | Snapshot | Sample | End


def read(path: Path) -> tuple[list[Event], int]:
    """And the number of lines that could not be read. Raises ValueError or OSError."""
    events: list[Event] = []
    unread = 0
    for line in filter(str.strip, path.read_text("utf-8-sig", "replace").split("\n")):
        try:
            events.append(event := msgspec.convert(json.loads(line), Event))
        except (ValueError, RecursionError, msgspec.ValidationError):
            unread += 1
            continue
        if isinstance(event, Start) and event.format_version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {event.format_version}, "
                f"and this Shoal reads up to {FORMAT_VERSION}"
            )
    if not events or not isinstance(events[0], Start):
        raise ValueError(f"{path} is not an event log; a job writes one with --event-log")
    return events, unread
