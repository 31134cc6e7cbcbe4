"""examples/pretrain.py."""

import os
import re
import signal

import pytest
import torch

from support.jobs import CHECKOUT


def test_a_killed_worker_changes_neither_the_losses_nor_the_best_model(jobs):
    def launch(ranks, output):
        flags = f"-np {ranks} --min-np 1 --commit-interval 0.2 --preload torch"
        options = f"--steps 120 --evaluate-every 20 --output {output}"
        options += " --batch-size 8 --width 16 --layers 1 --context 16"
        script = CHECKOUT / "examples/pretrain.py"
        return jobs.start("launch", *flags.split(), "python", script, *options.split())

    def losses(job):
        found = re.findall(r"step (\d+) on \d rank\(s\): held-out loss (\S+)", job.succeed().stdout)
        return {int(step): float(loss) for step, loss in found}

    calm, disturbed = launch(1, "calm.pt"), launch(2, "best.pt")
    disturbed.wait_for("step 20 on 2")
    os.kill(int(re.findall(r"rank 0 \(pid (\d+)", disturbed.stdout)[0]), signal.SIGKILL)
    expected = losses(calm)
    assert expected[120] < expected[0] - 2
    assert losses(disturbed) == pytest.approx(expected, abs=2e-3)
    assert "on 1 rank after a fault" in disturbed.stderr
    best = torch.load(jobs.folder / "best.pt")
    assert best["loss"] == pytest.approx(min(expected.values()), abs=2e-3)
    assert f"best held-out loss: {best['loss']:.4f}" in disturbed.stdout
