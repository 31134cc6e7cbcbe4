"""The folders of cpp/ include each other in one direction, and only the bindings know Python."""

import re
from pathlib import Path

CPP = Path(__file__).parents[2] / "cpp"
# Lowest first. A folder may include only itself and those before it.
LAYERS = [
    "base",
    "kernels",
    "request",
    "segment",
    "transfers",
    "queue",
    "gateway",
    "net",
    "p2p",
    "windows",
    "tables",
    "trace",
    "tests",
    "bindings",
]


def includes():
    """Each source's folder and name, with a header that it includes and that header's bracket."""
    for path in sorted([*CPP.rglob("*.h"), *CPP.rglob("*.cc")]):
        name = path.relative_to(CPP)
        for bracket, header in re.findall(
            r'^\s*#\s*include\s*([<"])(.+?)[>"]', path.read_text(), re.M
        ):
            yield name.parts[0], name, bracket, header


def test_every_folder_has_a_layer():
    assert {folder for folder, *_ in includes()} == set(LAYERS)


def test_includes_lead_only_to_lower_layers():
    upward = [
        f"{name} includes {header}"
        for folder, name, bracket, header in includes()
        if (bracket == '"' or (CPP / header).exists())
        and header.split("/")[0] not in LAYERS[: LAYERS.index(folder) + 1]
    ]
    assert upward == []


def test_only_the_bindings_include_python():
    users = {folder for folder, *_, header in includes() if re.search("pybind11|Python", header)}
    assert users == {"bindings"}
