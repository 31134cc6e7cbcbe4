"""torchrun's flags, and the PET_* variables that stand in for them."""

import argparse
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping
from typing import Any

from shoal.launcher.base import values
from shoal.launcher.cli.options import elastic_flags
from shoal.launcher.cli.options.actions import sets_variable
from shoal.launcher.cli.options.compatibility import Ignore
from shoal.launcher.output.torchrun_logs import Streams
from shoal.runtime.base.ranks import MAX_NODES
from shoal.runtime.protocol.stdio import Stream

_STREAMS: dict[str, tuple[Stream, ...]] = {
    "0": (),
    "1": ("stdout",),
    "2": ("stderr",),
    "3": ("stdout", "stderr"),
}
_IGNORED = {
    "monitor-interval": "a worker's end is seen at once",
    "start-method": "each worker runs the script as a program",
    "event-log-handler": "see --event-log",
    "logs-specs": "see --log-dir",
    "numa-binding": "workers are not bound to cores; start them with numactl and --no-python",
    "signals-to-handle": "TERM, INT, HUP, QUIT, USR1 and USR2 are always handled",
}


def add_flags(group: argparse._ActionsContainer) -> None:
    """One that is not given is None."""

    def add(names: str, meaning: str = argparse.SUPPRESS, **options: Any) -> None:
        *short, name = names.split()
        spellings = dict.fromkeys([*short, f"--{name}", f"--{name.replace('-', '_')}"])
        group.add_argument(*spellings, help=meaning, **options)

    def switch(names: str, meaning: str = argparse.SUPPRESS) -> None:
        add(names, meaning, action="store_const", const=True)

    add("nproc-per-node", "this node's ranks, or gpu, cpu or auto", type=_devices, metavar="N")
    add("nnodes", "the nodes, each of which runs this command", type=_nodes, metavar="MIN[:MAX]")
    add("rdzv-endpoint", "where the nodes meet", metavar="HOST[:PORT]")
    add("rdzv-backend", "static (default) needs --node-rank", choices=["static", "c10d"])
    add("rdzv-id", "the job's name", metavar="NAME")
    add("node-rank", "node 0 runs the coordinator", type=values.whole_number, metavar="N")
    add("rdzv-conf", type=_pairs)
    add("master-addr", type=values.non_empty)
    add("master-port", type=lambda text: 0 if text == "0" else values.port(text))
    add("local-addr", type=values.non_empty)
    switch("standalone")
    switch("-m module", "the command is a Python module")
    switch("no-python", "the command is not a Python script")
    switch("run-path")
    add("log-dir", type=values.non_empty)
    add("-r redirects", type=_streams)
    add("-t tee", type=_streams)
    add("local-ranks-filter", type=lambda text: values.rank_ranges(text) if text else None)
    for stream in _STREAMS["3"]:
        add(f"duplicate-{stream}-filters", type=_filters)
    add("role", action=sets_variable("ROLE"))
    add("shutdown-timeout", action=sets_variable("GRACE_PERIOD"))
    add("virtual-local-rank", action=sets_variable("VIRTUAL_LOCAL_RANK"), nargs=0, const=1)
    for name, reason in _IGNORED.items():
        add(name, action=Ignore, nargs=1, const=reason)


def spellings() -> set[str]:
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser)
    return set(parser._option_string_actions)


def apply_variables(arguments: argparse.Namespace, environment: Mapping[str, str]) -> None:
    """Adds what the variables set and no flag does. An empty one counts as unset."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.set_defaults(variables={}, ignored={})
    add_flags(parser)
    elastic_flags.add_max_restarts(parser)
    for action in parser._actions:
        variable, flag = f"PET_{action.dest.upper()}", f"--{action.dest}"
        text = environment.get(variable, "").strip()
        if not text or getattr(arguments, action.dest) is not None:
            continue
        try:
            words = [flag] * bool(values.whole_number(text)) if action.nargs == 0 else None
            given = parser.parse_args([f"{flag}={text}"] if words is None else words)
        except (argparse.ArgumentError, ArgumentTypeError) as error:
            raise ValueError(f"{variable}: {getattr(error, 'message', error)}") from None
        setattr(arguments, action.dest, getattr(given, action.dest))
        arguments.variables = given.variables | arguments.variables
        for reason in given.ignored.values():
            arguments.ignored = arguments.ignored | {variable: reason}


def _devices(text: str) -> int | str:
    if text in ("auto", "cpu", "gpu", "xpu"):
        return text
    try:
        return values.positive_integer(text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{error}, 'gpu', 'cpu' or 'auto'") from None


def _nodes(text: str) -> tuple[int, int]:
    counts = list(map(values.positive_integer, text.split(":", 1)))
    if not counts[0] <= counts[-1] <= MAX_NODES:
        raise ArgumentTypeError(f"{text!r} is not N or MIN:MAX, with at most {MAX_NODES} nodes")
    return counts[0], counts[-1]


def _pairs(text: str) -> dict[str, str]:
    pairs = {}
    for item in values.comma_list(text) if text.strip() else ():
        key, _, value = map(str.strip, item.partition("="))
        if not (key and value):
            raise ArgumentTypeError(f"{item!r} is not KEY=VALUE")
        pairs[key] = value
    return pairs


def _streams(text: str) -> Streams:
    if text in _STREAMS:
        return {None: _STREAMS[text]}
    if not re.fullmatch(r"\d{1,9}:[0-3](,\d{1,9}:[0-3])*", text):
        raise ArgumentTypeError(f"{text!r} is not 0, 1, 2 or 3, or a list such as 0:1,1:3")
    return {int(rank): _STREAMS[code] for rank, code in re.findall(r"(\d+):(\d)", text)}


def _filters(text: str) -> list[bytes]:
    """Two commas stand for one."""
    return [each.replace(b",,", b",") for each in re.findall(rb"(?:,,|[^,])+", os.fsencode(text))]
