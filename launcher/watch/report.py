"""Turn a job's event log into one HTML page."""

import argparse
import importlib.resources
import itertools
import math
import shlex
import string
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from html import escape
from pathlib import Path

from rich import filesize

from shoal.launcher.watch import event_log
from shoal.launcher.watch.history import History, Pause
from shoal.runtime.protocol.commits import describe_progress
from shoal.runtime.protocol.inspection import describe_cause

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 190, 50, 24
_UNITS = [(3600, "h"), (60, "min"), (1, "s")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, help="the file that --event-log named")
    parser.add_argument(
        "-o", "--output", type=Path, default="report.html", help="the page (default: %(default)s)"
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        events, unread = event_log.read(arguments.log)
        if arguments.output.exists() and arguments.output.samefile(arguments.log):
            raise ValueError("the report would overwrite its log")
        arguments.output.write_text(render(History(events)), "utf-8", "replace")
    except (OSError, ValueError, OverflowError) as error:
        parser.error(str(error))
    if unread:
        print(f"shoal: left out {unread} line(s) that could not be read", file=sys.stderr)
    print(f"wrote {arguments.output}")
    return 0


def render(history: History) -> str:
    ending = history.ending
    outcome = "has not ended" if not ending else ending.reason or "finished"
    summary = {
        "Duration": _duration(history.end - history.start),
        "Goodput": "none" if history.goodput is None else f"{history.goodput:.1%}",
        "Faults": str(sum(bool(each.causes) for each in history.pauses)),
        "Resizes": str(sum(not each.causes for each in history.pauses)),
        "Exit status": str(ending.status) if ending else "none",
    }
    if history.sent_bytes:
        summary["Sent by all nodes"] = filesize.decimal(sum(history.sent_bytes.values()))
    if saved := history.snapshot:
        age = _duration(history.end - saved.time + saved.age)
        summary["Saved"] = f"{describe_progress(saved.sequence, saved.step)}, {age} old"
    sizes = [*history.sizes, *((history.end, size) for _, size in history.sizes[-1:])]
    stairs = [
        (at, size) for (_, old), (at, new) in itertools.pairwise(sizes) for size in (old, new)
    ]
    page = importlib.resources.files(__package__).joinpath("report.html").read_text()
    return string.Template(page).substitute(
        command=escape(shlex.join(history.command)),
        when=escape(
            f"{datetime.fromtimestamp(history.start, UTC):%Y-%m-%d %H:%M:%S} UTC: {outcome}"
        ),
        summary="".join(f"<div><dt>{k}</dt><dd>{v}</dd></div>" for k, v in summary.items()),
        sizes=_chart(history, sizes[:1] + stairs, least_step=1),
        rates=_chart(history, sorted(history.rates), least_step=0.001),
        pauses=_table(
            ("At", "Cause", "Ranks after", "Detect", "Regroup", "Restore", "Redone"),
            (_pause_row(each, history.start) for each in history.pauses),
        ),
        ranks=_table(
            ("Rank", "Host", "Working", "Waiting", "Share working", "Steps", "CPU", "Peak memory"),
            _rank_rows(history),
        ),
    )


def _pause_row(pause: Pause, origin: float) -> list[str]:
    done = pause.recovery
    cause = describe_cause(done.cause, done.drained) if done else "a resize"
    cells = [_duration(pause.start - origin), escape("\n".join(pause.causes) or cause)]
    if not done:
        return [*cells, "", "", _duration(pause.end and pause.end - pause.start), "", ""]
    times = (pause.detect, done.regroup, done.transfer + done.restore, done.rolled_back or None)
    return [*cells, str(done.size), *map(_duration, times)]


def _rank_rows(history: History) -> Iterable[list[str]]:
    for rank, time in sorted(history.ranks.items()):
        seconds, working = max(time.seconds, 1e-9), time.seconds - time.waiting
        bar = f'<span class="bar"><span style="width: {working / seconds:.0%}"></span></span>'
        usage = (
            f"{time.steps:,.0f}",
            f"{time.cpu / seconds:.0%}",
            f"{time.peak_memory / 2**20:,.0f} MiB",
        )
        yield [
            str(rank),
            escape(", ".join(sorted(time.hosts))),
            _duration(working),
            _duration(time.waiting),
            bar,
            *usage,
        ]


def _table(headings: Sequence[str], rows: Iterable[list[str]]) -> str:
    """The cells are HTML. Only the second column is text."""

    def row(cells: Sequence[str], tag: str) -> str:
        kinds = ("" if index == 1 else ' class="number"' for index in range(len(cells)))
        return (
            "<tr>"
            + "".join(f"<{tag}{k}>{cell}</{tag}>" for k, cell in zip(kinds, cells, strict=True))
            + "</tr>\n"
        )

    body = "".join(row(each, "td") for each in rows)
    return f"<table>{row(headings, 'th')}{body}</table>" if body else "<p>None.</p>"


def _chart(history: History, points: list[tuple[float, float]], least_step: float) -> str:
    if not points:
        return "<p>Nothing was recorded.</p>"
    span, highest = max(history.end - history.start, 1e-3), max(value for _, value in points)
    step = max(least_step, _round_step(highest / 4))
    top = step * max(1, math.ceil(highest / step))

    def x(at: float) -> float:
        return round(_LEFT + (at - history.start) / span * (_WIDTH - _LEFT - _MARGIN), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _MARGIN - value / top * (_HEIGHT - 1.5 * _MARGIN), 1)

    parts = []
    for value in (step * number for number in range(round(top / step) + 1)):
        parts.append(_tag("line", x1=_LEFT, x2=x(history.end), y1=y(value), y2=y(value)))
        parts.append(_tag("text", f"{value:g}", x=_LEFT - 8, y=y(value) + 4, text_anchor="end"))
    unit, name = next((each for each in _UNITS if span >= 4 * each[0]), _UNITS[-1])
    tick = _round_step(span / unit / 8)
    for at in (tick * number for number in range(int(span / unit / tick) + 1)):
        place = x(history.start + at * unit)
        parts.append(_tag("text", f"{at:g} {name}", x=place, y=_HEIGHT - 4, text_anchor="middle"))
    for pause in history.pauses:
        left, right = x(pause.lost_from), x(pause.end or history.end)
        parts.append(
            _tag("rect", x=left, width=max(2, right - left), y=y(top), height=y(0) - y(top))
        )
    parts.append(_tag("polyline", points=" ".join(f"{x(at)},{y(value)}" for at, value in points)))
    return _tag("svg", "".join(parts), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")


def _tag(name: str, content: str = "", **attributes: object) -> str:
    listed = "".join(f' {key.replace("_", "-")}="{value}"' for key, value in attributes.items())
    return f"<{name}{listed}>{content}</{name}>"


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(least, 1e-9)))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= least)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, name in _UNITS:
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.1f} {name}"
    return f"{seconds * 1000:,.0f} ms"
