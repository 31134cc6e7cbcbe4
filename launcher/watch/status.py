"""Show how a running job's ranks are doing, and whom it waits for."""

import argparse
import contextlib
import sys
import textwrap
from collections.abc import Iterator

import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from shoal.launcher.watch import remote
from shoal.launcher.watch.survey import Survey
from shoal.runtime.base.ranks import describe_ranks
from shoal.runtime.membership.succession import describe_generation
from shoal.runtime.protocol.commits import describe_progress

_NAMES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="go on until the job ends")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each look")
    remote.add_job_argument(parser)


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    address, has_shown = remote.find_job(parser, arguments.job), False
    console = Console(width=None if sys.stdout.isatty() else 120, highlight=False)
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        while arguments.watch or not has_shown:
            if not isinstance(reply := remote.ask(address, remote.Look()), Survey):
                print(
                    f"shoal: {'the job has ended' if has_shown else reply.reason}", file=sys.stderr
                )
                return 0 if has_shown else 1
            has_shown = True
            if arguments.json:
                print(msgspec.json.encode(msgspec.structs.asdict(reply)).decode(), flush=True)
                continue
            if arguments.watch:
                console.clear()
            console.print(Group(*_describe(reply)), crop=False)
    return 0


def _describe(survey: Survey) -> Iterator[RenderableType]:
    size = sum(len(node.ranks) for node in survey.nodes)
    number = describe_generation(survey.generation)
    if not size:
        yield _plain("no generation is running: some ranks have yet to call init(), or to regroup")
    else:
        yield _plain(f"generation {number}: {size} ranks on {len(survey.nodes)} node(s)")
    if saved := survey.snapshot:
        what = describe_progress(saved.sequence, saved.step)
        yield _plain(f"{what} was saved {saved.age:,.0f} s ago, in {saved.location}")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    shares = ["share"] * any(rank.share is not None for rank in survey.ranks)
    for heading in ("rank", "host", "pid", "steps/s", "CPU", "memory", "waiting", *shares, ""):
        table.add_column(heading, justify="left" if heading in ("host", "") else "right")
    for rank in survey.ranks:
        figures = (
            f"{rank.steps_per_second:.1f}",
            f"{rank.cpu:.0%}",
            f"{rank.memory_bytes / 2**20:,.0f} MiB",
            f"{rank.waiting:.0%}",
            *("" if rank.share is None else f"{rank.share:.1%}" for _ in shares),
        )
        remark = "stopped" if rank.is_stopped else "straggler" * (rank.rank == survey.straggler)
        table.add_row(str(rank.rank), _plain(rank.host), str(rank.pid), *figures, remark)
    yield from [table] if survey.ranks else []
    yield from (
        _plain(f"{node.host} does not answer") for node in survey.nodes if not node.has_answered
    )
    yield from map(_plain, _findings(survey))


def _findings(survey: Survey) -> Iterator[str]:
    if survey.straggler is not None:
        yield f"rank {survey.straggler} is the straggler"
    for pending in survey.stuck:
        more = len(pending.operations) - _NAMES_SHOWN
        names = ", ".join(pending.operations[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
        yield f"waiting for {describe_ranks(pending.missing_ranks)} in {names}"
    missing = {rank for pending in survey.stuck for rank in pending.missing_ranks}
    for rank in [each for each in survey.ranks if each.rank in missing]:
        if rank.stack is not None:
            yield f"\nrank {rank.rank} is at:\n{textwrap.indent(rank.stack.rstrip(), '  ')}"
        else:
            why = (
                "is stopped by a signal"
                if rank.is_stopped
                else "gave no stack; it may be holding the GIL"
            )
            yield f"\nrank {rank.rank} {why}"


def _plain(text: str) -> Text:
    """Names come from the script, and must not steer the terminal."""
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return Text(safe, overflow="ignore", no_wrap=True)
