"""Imports run one way. pyproject.toml lists the layers, for import-linter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import CHECKOUT


@pytest.fixture
def lint(tmp_path):
    """The linter does not read setup.cfg's package_dir, so it gets the layout as installed."""
    only_python = shutil.ignore_patterns("__pycache__", "*.so")
    for folder, place in [("plugins", ""), ("launcher", "launcher"), ("runtime", "runtime")]:
        shutil.copytree(CHECKOUT / folder, tmp_path / "shoal" / place, ignore=only_python)
    (tmp_path / "shoal/runtime/_core.py").touch()
    linter = Path(sys.executable).with_name("lint-imports")
    command = [linter, "--no-cache", CHECKOUT / "pyproject.toml"]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}
    return lambda: subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)


def test_the_layers_hold(lint):
    result = lint()
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_import_against_the_layers_is_found(lint, tmp_path):
    wrong = {
        "runtime.protocol.wire": "shoal.runtime.storage.store",
        "runtime.client.runtime": "shoal.runtime.daemon.clients",
        "runtime.membership.causes": "asyncio",
        "runtime.storage.store": "torch",
        "launcher.hosts.lists": "shoal.runtime.daemon.forks",
        "launcher.output.screen": "shoal.launcher.jobs.spec",
        "_collectives.ops": "shoal._decentralized.weights",
        "numpy._arrays": "shoal.launcher.base.values",
    }
    for module, imported in wrong.items():
        with (tmp_path / "shoal" / f"{module.replace('.', '/')}.py").open("a") as file:
            file.write(f"import {imported}\n")
    output = lint().stdout
    assert [each for each in wrong.items() if "shoal.{} -> {}".format(*each) not in output] == []
