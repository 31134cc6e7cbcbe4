"""Turns horovodrun's YAML configuration into the flags that it stands for."""

import argparse
from collections.abc import Collection, Iterator, Mapping

import yaml

from shoal.launcher.base.text_file import read_text
from shoal.launcher.cli.options import flags

# What each section's keys lack, to be flags.
_SECTIONS = {
    "params": "",
    "autotune": "autotune-",
    "timeline": "timeline-",
    "stall_check": "stall-check-",
    "library_options": "",
    "logging": "log-",
}


def apply_config(arguments: argparse.Namespace) -> dict[str, str]:
    """Adds what the file sets and no flag does. Returns where it sets each of those variables."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    flags.add_flags(parser)
    path, defaults = arguments.config_file, vars(parser.parse_args([]))
    variables: dict[str, str] = {}
    origins: dict[str, str] = {}
    ignored: dict[str, str] = {}
    for key, name, value in _settings(path, parser._option_string_actions):
        try:
            given = parser.parse_args(_flag(name, value, parser._option_string_actions))
        except argparse.ArgumentError as error:
            raise ValueError(f"{path}: {key}: {error.message}") from None
        variables |= given.variables
        origins |= dict.fromkeys(given.variables.keys() - arguments.variables, f"{path}: {key}")
        ignored |= given.ignored
        for field in defaults.keys() - {"variables", "ignored"}:
            if getattr(given, field) != defaults[field]:
                ignored[f"{field} in {path}"] = "give it as a flag"
    arguments.variables = variables | arguments.variables
    arguments.ignored = ignored | arguments.ignored
    return origins


def _settings(path: str, known: Collection[str]) -> Iterator[tuple[str, str, object]]:
    """Each has its key, the name of its flag, and its value."""
    for section, content in _entries(_load(path), path):
        if section == "controller" and str(content).lower() in ("gloo", "mpi"):
            yield section, str(content).lower(), True
        elif section == "controller":
            raise ValueError(f"{path}: controller is {content!r}, not gloo or mpi")
        elif section not in _SECTIONS:
            raise ValueError(
                f"{path}: {section!r} is not one of controller, {', '.join(_SECTIONS)}"
            )
        else:
            for key, value in _entries(content, f"{path}: {section}"):
                name = (_SECTIONS[section] + key.replace("_", "-")).removesuffix("-enabled")
                if f"--{name}" not in known:
                    raise ValueError(f"{path}: {section} has no setting {key!r}")
                yield f"{section}.{key}", name, value


def _load(path: str) -> object:
    # Tabs cannot indent YAML, but people type them.
    text = read_text(path).expandtabs()
    try:
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line} is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _entries(mapping: object, where: str) -> Iterator[tuple[str, object]]:
    if mapping is not None and not isinstance(mapping, dict):
        raise ValueError(f"{where} must hold 'key: value' lines")
    for key, value in (mapping or {}).items():
        if value is not None:
            yield str(key).lower().replace("-", "_"), value


def _flag(name: str, value: object, known: Mapping[str, argparse.Action]) -> list[str]:
    if isinstance(value, list | dict):
        raise argparse.ArgumentError(None, "it takes a single value")
    if known[f"--{name}"].nargs != 0:
        return [f"--{name}={value}"]
    if (switch := str(value).lower()) not in ("true", "false"):
        raise argparse.ArgumentError(None, f"{str(value)!r} is not true or false")
    if switch == "true":
        return [f"--{name}"]
    return [f"--no-{name}"] if f"--no-{name}" in known else []
