"""Turns horovodrun's YAML configuration into the flags that it stands for."""

from collections.abc import Collection, Iterator

import yaml

from shoal.launcher.options.text_file import read_text

# What each section's keys lack, to be flags.
_SECTIONS = {
    "params": "",
    "autotune": "autotune-",
    "timeline": "timeline-",
    "stall_check": "stall-check-",
    "library_options": "",
    "logging": "log-",
}


def config_flags(path: str, known: Collection[str]) -> list[str]:
    try:
        # Tabs cannot indent YAML, but people type them.
        config = yaml.safe_load(read_text(path).expandtabs())
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    flags = []
    for section, content in _entries(config, path):
        if section == "controller" and str(content).lower() in ("gloo", "mpi"):
            flags.append(f"--{str(content).lower()}")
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
                flags += _flag(name, value, known)
    return flags


def _entries(mapping: object, where: str) -> Iterator[tuple[str, object]]:
    if mapping is not None and not isinstance(mapping, dict):
        raise ValueError(f"{where} must hold 'key: value' lines")
    for key, value in (mapping or {}).items():
        if value is not None:
            yield str(key).lower().replace("-", "_"), value


def _flag(name: str, value: object, known: Collection[str]) -> list[str]:
    switch = str(value).lower()
    if f"--no-{name}" in known and switch in ("true", "false"):
        return [f"--{name}" if switch == "true" else f"--no-{name}"]
    if isinstance(value, bool) and name.endswith("timestamp"):
        return [f"--{name}"] if value else []
    return [f"--{name}={value}"]
