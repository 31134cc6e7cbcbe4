"""What scripts, command lines and pickles may rely on.

Running this file adds what is new to the list. A line that is there must never be taken out.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import pickle
import pkgutil
import re
import types
from pathlib import Path

import pytest

import shoal
from shoal.launcher.cli import main

LISTED = Path(__file__).with_name("interface.txt")
# Begins a line that has a module and a name, as the pickle of something public has them.
PICKLED = "pickled "


def public_modules(package=shoal):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_") and found.name not in ("launcher", "runtime"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters]
    return re.sub(r"<[^>]* at 0x\w+>", "...", str(inspect.Signature(bare)))


def pickled_names(value):
    names = []

    class Recorder(pickle.Pickler):
        def reducer_override(self, part):
            if isinstance(part, type | types.FunctionType) and part.__module__.startswith("shoal"):
                names.append(f"{PICKLED}{part.__module__} {part.__qualname__}")
            return NotImplemented

    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        Recorder(io.BytesIO()).dump(value)
        return names
    return []


def describe(prefix, value):
    yield prefix + (signature(value) if callable(value) else "")
    yield from pickled_names(value)
    returned = getattr(value, "__annotations__", {}).get("return")
    kind = returned if prefix.endswith("Optimizer") else value
    for base in kind.__mro__ if isinstance(kind, type) else ():
        for name in vars(base) if base.__module__.startswith("shoal") else ():
            if not name.startswith("_") and name != "around":
                member = getattr(kind, name, None)
                yield f"{prefix}.{name}{signature(member) if callable(member) else ''}"


def interface():
    # A submodule exports the same objects again, so it only names them.
    described = ("", ".numpy", ".torch", ".torch.elastic", ".torch.elastic.state", ".torch.ps")
    described += (".numpy.elastic",)
    for module in public_modules():
        for name in getattr(module, "__all__", list(vars(module))):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if name.startswith("_") or isinstance(value, types.ModuleType):
                continue
            homes = [importlib.import_module(f"shoal{each}") for each in described]
            is_repeat = module not in homes and any(vars(h).get(name) is value for h in homes)
            yield from [path] if is_repeat else describe(path, value)
    (commands,) = main.shoal_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if not isinstance(action, argparse._HelpAction):
                words = action.option_strings or action.choices or [action.dest.upper()]
                yield from (f"shoal {command} {word}" for word in words)


def split(line):
    name, _, parameters = line.partition("(")
    return name, [each for each in re.split(r", (?=[*/\w]+(?:=|,|$))", parameters[:-1]) if each]


def takes_every_call(new, old):
    def by_position(parameters):
        return parameters[: next((i for i, p in enumerate(parameters) if p[0] == "*"), None)]

    return (
        by_position(new)[: len(by_position(old))] == by_position(old)
        and set(old) - {"*"} <= set(new)
        and all("=" in each or each[0] == "*" for each in set(new) - set(old))
    )


@pytest.fixture(scope="module")
def present():
    return set(interface())


def test_all_that_is_public_is_listed(present):
    assert present - set(LISTED.read_text().splitlines()) == set()


def test_all_that_was_ever_listed_still_works(present):
    parameters, lost = dict(map(split, present)), []
    for line in LISTED.read_text().splitlines():
        name, old = split(line)
        if line.startswith(PICKLED):
            pickle.loads(b"\x80\x04c%b\n%b\n." % tuple(line.encode().split()[1:]))
        elif name not in parameters or not takes_every_call(parameters[name], old):
            lost.append(line)
    assert lost == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("f(a, b=(1, 2), *, c=3)", True),
        ("f(a, b=(1, 2), d=0, *rest, c=3, **more)", True),
        ("f(a, d=0, b=(1, 2), *, c=3)", False),
        ("f(a, b=(1, 5), *, c=3)", False),
        ("f(a, *, b=(1, 2), c=3)", False),
        ("f(a, b=(1, 2), *, c=3, d)", False),
        ("f(a, b=(1, 2))", False),
    ],
)
def test_a_signature_may_only_grow(new, is_compatible):
    assert takes_every_call(split(new)[1], split("f(a, b=(1, 2), *, c=3)")[1]) == is_compatible


if __name__ == "__main__":
    lines = {*LISTED.read_text().splitlines(), *interface()}
    LISTED.write_text("".join(f"{line}\n" for line in sorted(lines)))
