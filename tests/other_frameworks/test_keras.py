"""Horovod's Keras interface on each backend, and the examples."""

import re
from pathlib import Path

import pytest

from support.jobs import CHECKOUT
from support.ranks import logical_nodes

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["jax", "torch", "tensorflow"])
def test_a_horovod_script_learns_what_one_process_does(jobs, backend):
    script = Path(__file__).with_name("keras_script.py")
    command = ["launch", "--compat", "-H", logical_nodes([2, 1]), "python", script]
    job = jobs.start(*command, env={"KERAS_BACKEND": backend}).succeed(360)
    assert job.stdout.count("verified") == 3


@pytest.mark.parametrize("example", ["jax_digits.py", "keras_digits.py"])
def test_the_examples_learn(jobs, example):
    job = jobs.start("launch", "-np", "2", "--min-np=1", "python", CHECKOUT / "examples" / example)
    assert float(re.search(r"test accuracy ([\d.]+)", job.succeed().stdout)[1]) > 0.9
