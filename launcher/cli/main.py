"""The `shoal` and `launch` commands."""

import argparse
import signal
import sys
from importlib import metadata
from typing import Any, NoReturn

from shoal.launcher.cli import launch
from shoal.launcher.cli.options.flags import with_command_marked


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(metadata.version("shoal"))
        parser.exit()


def launch_main() -> NoReturn:
    parser = _launch_parser()
    sys.exit(launch.main(parser, parser.parse_args(with_command_marked(parser, sys.argv[1:]))))


def shoal_main() -> NoReturn:
    words = sys.argv[1:]
    if words[:1] == ["launch"]:
        words[1:] = with_command_marked(_launch_parser(), words[1:])
    arguments = shoal_parser().parse_args(words)
    try:
        sys.exit(arguments.main(arguments.parser, arguments))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def shoal_parser() -> argparse.ArgumentParser:
    # Here, so that `launch` does not wait for them.
    from shoal.launcher.cli import export, standalone, steer
    from shoal.launcher.cli.bench import command as bench
    from shoal.launcher.cli.doctor import command as doctor
    from shoal.launcher.watch import report, status, timeline

    parser = argparse.ArgumentParser(
        prog="shoal", description="A launcher and runtime for distributed training."
    )
    _add_version(parser)
    commands = parser.add_subparsers(title="commands", required=True)
    drain = "Move a running elastic job off a host, with nothing rolled back."
    resize = "Change the number of ranks in a running elastic job."
    for name, summary, add_arguments, main in [
        ("launch", launch.__doc__, launch.add_arguments, launch.main),
        ("coordinator", standalone.__doc__, standalone.add_arguments, standalone.main),
        ("drain", drain, steer.add_drain_arguments, steer.main),
        ("resize", resize, steer.add_resize_arguments, steer.main),
        ("status", status.__doc__, status.add_arguments, status.main),
        ("report", report.__doc__, report.add_arguments, report.main),
        ("export", export.__doc__, export.add_arguments, export.main),
        ("timeline", timeline.__doc__, timeline.add_arguments, timeline.main),
        ("doctor", doctor.__doc__, doctor.add_arguments, doctor.main),
        ("bench", bench.__doc__, bench.add_arguments, bench.main),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        _add_version(command)
        add_arguments(command)
        command.set_defaults(main=main, parser=command)
    return parser


def _launch_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="launch", description=launch.__doc__)
    _add_version(parser)
    launch.add_arguments(parser)
    return parser


def _add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-v", "--version", action=_PrintVersion, nargs=0, help="print the version")
