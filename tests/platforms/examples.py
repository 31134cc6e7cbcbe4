"""The examples, as scripts/check-platforms runs them. The suite does not collect this file."""

import os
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


def test_fine_tuning_goes_on_through_resets_a_blackout_and_a_stop(jobs):
    """In a network of its own, so it needs the model that the last test has downloaded."""
    private = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if (trial := jobs.start(*private, "ss", "-V")).wait():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(trial.stderr)
    launch = f"launch --min-np 1 -H {logical_nodes([1, 1])} --state-dir state --grace-period 120"
    flags = "--no-bfloat16 --steps 14 --batch-size 2 --micro-batch 1 --context 16"
    command = [*launch.split(), "python", CHECKOUT / "examples/finetune.py", *flags.split()]
    job = jobs.start(*private, *command, env={"HF_HUB_OFFLINE": "1"})

    def steps(job):
        return [int(each) for each in re.findall(r"step (\d+) on 2 rank", job.stdout)]

    def after_step(number, *disturbance):
        wait_until(lambda: number in steps(job) or job.process.poll(), lambda: job.stderr, PATIENCE)
        assert job.process.poll() is None, job.stderr
        inside = ["nsenter", f"--target={job.process.pid}", "-U", "-n", "--preserve-credentials"]
        jobs.start(*inside, *disturbance).succeed()

    after_step(2, "ss", "-Kt", "state", "established")
    after_step(5, "ip", "link", "set", "lo", "down")
    job.wait_for("no word from 127.0.0.1, 127.0.0.2")
    after_step(5, "ip", "link", "set", "lo", "up")
    after_step(8, "true")
    job.process.terminate()
    assert job.wait(PATIENCE) == 75, job.stderr
    assert "lost its connection to" in job.stderr
    assert f"step {steps(job)[-1]} is saved in" in job.report
    rerun = jobs.start(*private, *command, env={"HF_HUB_OFFLINE": "1"}).succeed(PATIENCE)
    assert steps(job) + steps(rerun) == list(range(1, 15))
