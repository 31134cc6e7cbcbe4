"""Merge the ranks' timelines into one trace, on one clock."""

import argparse
import contextlib
import glob
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]

_UNNAMED = re.compile(r"(.*\.noname)\.\d+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["merge"])
    parser.add_argument(
        "traces", nargs="+", metavar="TRACE", help="files, or the prefix that the job was given"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="timeline.json",
        help="the merged trace (default: %(default)s)",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        output = arguments.output.resolve()
        paths = [
            path for each in arguments.traces for path in _files(each) if path.resolve() != output
        ]
        if not paths:
            raise ValueError(f"{arguments.output} would overwrite the only trace")
        traces = sorted(map(_Trace, paths), key=lambda trace: (trace.rank, trace.start))
        origin = min(trace.start for trace in traces)
        with output.open("w") as file:
            events = (e for pid, trace in enumerate(traces, 1) for e in trace.events(pid, origin))
            file.write('{"traceEvents": [\n' + json.dumps(next(events)))
            file.writelines(",\n" + json.dumps(event) for event in events)
            file.write("\n]}\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"merged {len(traces)} timelines into {arguments.output}; open it at ui.perfetto.dev")
    return 0


def _files(given: str) -> list[Path]:
    if Path(given).is_file():
        return [Path(given)]
    found = glob.glob(f"{glob.escape(given)}[0-9]*.json")
    if not found:
        raise ValueError(f"there is no {given}, and no {given}0.json")
    return list(map(Path, found))


class _Trace:
    """In the merged trace it is a process, and each of its rows is a thread or more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        notes: dict[str, Any] = {}
        for event in self._read():
            notes |= event.get("args", {}) if event.get("pid") == 0 else {}
        try:
            self.rank, self._host = int(notes["rank"]), notes["host"]
            self.start = int(notes["start_time_since_epoch_in_micros"] + notes["offset_in_micros"])
        except (KeyError, TypeError):
            raise ValueError(f"{path} is not a timeline that Shoal wrote") from None

    def events(self, pid: int, origin: int) -> Iterator[Event]:
        """A span that a kill has left open ends with the trace."""
        yield _naming("process_name", f"rank {self.rank} on {self._host}", pid, 0)
        yield {"name": "process_sort_index", "ph": "M", "pid": pid, "args": {"sort_index": pid}}
        rows, lanes, last = {}, _Lanes(), 0
        stacks: dict[tuple[int, int], list[Event]] = defaultdict(list)
        for event in self._read():
            if event.get("name") == "process_name":
                rows[event["pid"]] = event["args"]["name"]
            if event.get("ph") not in ("B", "E"):
                continue
            key, at = (event["pid"], event["tid"]), event["ts"] + self.start - origin
            last, row = max(last, at), rows.get(key[0], "")
            if event["ph"] == "B":
                tid, label = (
                    (stacks[key][0]["tid"], None) if stacks[key] else lanes.take(row, key[1], at)
                )
                yield from [_naming("thread_name", label, pid, tid)] if label is not None else []
                span = {"name": event["name"], "ph": "X", "ts": at, "pid": pid, "tid": tid}
                stacks[key].append(span | {"args": {"row": row}})
            elif stacks.get(key):
                span = stacks[key].pop()
                yield span | {"dur": max(0, at - span["ts"])}
                if not stacks[key]:
                    lanes.free_at[span["tid"]] = at
                    del stacks[key]
        for span in itertools.chain(*stacks.values()):
            yield span | {"dur": last - span["ts"], "args": span["args"] | {"unfinished": True}}

    def _read(self) -> Iterator[Event]:
        """Leaves out the brackets, and a last line that a kill has cut short."""
        with self._path.open(errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    if isinstance(event := json.loads(line.rstrip("],\r\n")), dict):
                        yield event


class _Lanes:
    """Unnamed requests have a row each, and share a few lanes here."""

    def __init__(self) -> None:
        self.free_at: dict[int, float] = {}
        self._lanes: dict[tuple[str, int], list[int]] = defaultdict(list)

    def take(self, row: str, thread: int, at: float) -> tuple[int, str | None]:
        """Its number, and its name if it is new."""
        label = unnamed[1] if (unnamed := _UNNAMED.fullmatch(row)) else row
        lanes = self._lanes[label, thread]
        free = next((lane for lane in lanes if self.free_at[lane] <= at), None)
        if free is None:
            lanes.append(len(self.free_at) + 1)
        self.free_at[free or lanes[-1]] = float("inf")
        return (free, None) if free else (lanes[-1], label)


def _naming(kind: str, name: str, pid: int, tid: int) -> Event:
    return {"name": kind, "ph": "M", "pid": pid, "tid": tid, "args": {"name": name}}
