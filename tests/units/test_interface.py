"""What scripts and command lines may rely on, and which way imports run.

To add to the public interface, run this file, and check that the list has only grown.
"""

import argparse
import ast
import importlib
import inspect
import re
import types
from pathlib import Path

from shoal.launcher import cli

CHECKOUT = Path(__file__).parents[2]
LISTED = Path(__file__).with_name("interface.txt")
MODULES = ("", ".numpy", ".torch", ".torch.elastic", ".torch.elastic.state", ".torch.ps")


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return re.sub(r"<[^>]* at 0x\w+>", "...", str(inspect.Signature(bare)))


def describe(prefix, value):
    yield prefix + (signature(value) if callable(value) else "")
    returned = getattr(value, "__annotations__", {}).get("return")
    kind = returned if prefix.endswith("Optimizer") else value
    for base in kind.__mro__ if isinstance(kind, type) else ():
        for name in vars(base) if base.__module__.startswith("shoal") else ():
            if not name.startswith("_") and name != "around":
                member = getattr(kind, name, None)
                yield f"{prefix}.{name}{signature(member) if callable(member) else ''}"


def interface():
    for module in map(importlib.import_module, (f"shoal{each}" for each in MODULES)):
        for name in getattr(module, "__all__", vars(module)):
            value = getattr(module, name)
            if not name.startswith("_") and not isinstance(value, types.ModuleType):
                yield from describe(f"{module.__name__}.{name}", value)
    (commands,) = cli.shoal_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if not isinstance(action, argparse._HelpAction):
                words = action.option_strings or action.choices or [action.dest.upper()]
                yield from (f"shoal {command} {word}" for word in words)


def test_the_public_interface_is_as_listed():
    assert set(interface()) == set(LISTED.read_text().splitlines())


def imports_in(folder):
    for path in (CHECKOUT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            place = str(path.relative_to(CHECKOUT))
            if isinstance(node, ast.ImportFrom):
                yield place, node.module
            elif isinstance(node, ast.Import):
                yield from ((place, each.name) for each in node.names)


def test_imports_run_one_way():
    forbidden = {
        "runtime": r"shoal(?!\.runtime)|torch|mpi4py",
        "launcher": r"shoal(?!\.(runtime|launcher))|torch|mpi4py",
        "plugins": r"shoal\.launcher",
    }
    allowed = r"runtime/engines/.* (torch|mpi4py)|runtime/client/runtime.py torch|plugins/_run"
    found = [
        f"{place} {module}"
        for folder, pattern in forbidden.items()
        for place, module in imports_in(folder)
        if re.match(pattern, module)
    ]
    assert "runtime/engines/gloo.py torch" in found
    assert [each for each in found if not re.match(allowed, each)] == []


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(set(interface()))))
