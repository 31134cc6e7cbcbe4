"""The examples, as scripts/check-platforms runs them. The suite does not collect this file."""

import re

import pytest

from support.jobs import CHECKOUT, wait_until
from support.ranks import logical_nodes

PATIENCE = 900
pytestmark = pytest.mark.timeout(2 * PATIENCE)


def test_sixteen_ranks_train(jobs):
    job = jobs.start("launch", "-np", "16", "python", CHECKOUT / "examples/train.py")
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)% on 16 rank", job.succeed(PATIENCE).stdout)
    assert float(accuracy) >= 97


def test_fine_tuning_on_two_nodes_goes_on_after_a_kill(jobs):
    launch = f"launch -np 2 --min-np 1 -H {logical_nodes([1, 1])} --commit-interval 0 python"
    flags = "--sharded --no-bfloat16 --steps 6 --batch-size 2 --micro-batch 1 --context 16"
    job = jobs.start(*launch.split(), CHECKOUT / "examples/finetune.py", *flags.split())
    wait_until(
        lambda: "step 3 on 2" in job.stdout or job.process.poll(), lambda: job.stderr, PATIENCE
    )
    assert job.process.poll() is None, job.stderr
    job.worker(1).kill()
    assert "after a fault" in job.succeed(PATIENCE).stderr
    assert job.stdout.count("step 2 ") == 1
    assert "step 6 " in job.stdout
    losses = [float(each) for each in re.findall(r"held-out loss \w+: (.*)", job.stdout)]
    assert losses[-1] < losses[0]
