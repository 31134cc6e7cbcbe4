"""Discovery scripts as people save them."""

import asyncio
import codecs
import sys

import pytest

from shoal.launcher.hosts.discovery import discover
from shoal.launcher.hosts.lists import Host

SHELL = 'for host in a b; do\n  echo "$host:$(cat "$(dirname "$0")/slots")${1:-}"\ndone\n'
PYTHON = """\
import pathlib, sys
slots = pathlib.Path(__file__).with_name("slots").read_text() + "".join(sys.argv[1:])
print(f"a:{slots}\\nb:{slots}")
"""
FORMS = {
    "clean": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
}


@pytest.fixture
def hosts_from(tmp_path):
    (tmp_path / "slots").write_text("2")

    def run(data, mode=0o755, name="hosts", arguments=""):
        (script := tmp_path / name).write_bytes(data)
        script.chmod(mode)
        return asyncio.run(discover(f"{script}{arguments}", 60))

    return run


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "text",
    [f"#!/bin/sh\n{SHELL}", f"#! /usr/bin/env bash\n{SHELL}", f"#!{sys.executable} -I\n{PYTHON}"],
    ids=["sh", "bash", "python"],
)
def test_a_script_runs_like_a_clean_one_and_finds_the_files_beside_it(hosts_from, text, form):
    data = FORMS[form](text)
    assert hosts_from(data, 0o644, "my hosts") == [Host("a", 2), Host("b", 2)]
    assert hosts_from(data, arguments=" '5'") == [Host("a", 25), Host("b", 25)]


@pytest.mark.parametrize("form", FORMS)
def test_an_executable_without_an_interpreter_is_for_sh(hosts_from, form):
    assert hosts_from(FORMS[form](SHELL)) == [Host("a", 2), Host("b", 2)]


def test_a_program_runs_as_it_is():
    assert asyncio.run(discover("/bin/echo a:3", 60)) == [Host("a", 3)]


@pytest.mark.parametrize(
    ("data", "mode", "message"),
    [
        (b"a:2\n", 0o644, "hosts is not executable; run: chmod \\+x"),
        (b"#!/usr/bin/awk -f\r\n", 0o755, "has CRLF line ends or a BOM; run: dos2unix"),
        (b"#!/bin/bash\r\necho $BASH_SOURCE\r\n", 0o755, "has CRLF line ends"),
        ("#!/bin/sh\n".encode("utf-16"), 0o755, "is in UTF-16"),
        (b"#!/no/python3\n", 0o755, "/no/python3: not found"),
        (b"#!/bin/sh -e\r\nfalse\r\necho a\r\n", 0o755, "exited with status 1"),
    ],
)
def test_one_that_cannot_run_gets_one_line_with_the_cause(hosts_from, data, mode, message):
    with pytest.raises(ValueError, match=f"^the host discovery script .*{message}.*$"):
        hosts_from(data, mode)
