"""What scripts/gpu-check leaves out, since only the simulated GPU can show it. CI runs both."""

import argparse
import re
import subprocess

import pytest

from devices.runs import Run, launch
from shoal.launcher.cli.doctor import command as doctor
from support.jobs import CHECKOUT

PROMISES = [
    "an_elastic_job_does_not_pin_nccl_to_loopback",
    "a_missing_wait_is_caught",
    "no_collective_makes_the_host_wait",
    "a_bucket_does_not_hold_up_backward",
    "a_second_gpu_is_refused",
    "state_goes_from_gpu_to_gpu",
    "restoring_needs_no_room_and_keeps_the_device",
    "a_commit_goes_on_behind_the_next_step",
    "a_commit_whose_weights_change_meanwhile_is_made_again",
    "own_gpu_only",
]


def train(folder, events, *flags, ranks=3, apart=False, **options):
    launcher = launch(ranks, "--min-np=2", *flags, apart=apart)
    return Run(folder, launcher, "mishaps", {"ranks": ranks, "events": events, **options})


def test_promises(tmp_path):
    launcher = launch(2, "--min-np=2", "--commit-interval=3600")
    run = Run(tmp_path, launcher, "promises", {"ranks": 2, "sets_device": False, "cases": PROMISES})
    assert not run.failure, run.output
    assert sorted(each["name"] for each in run.reports("passed")) == sorted(2 * PROMISES)


def test_a_corrupt_commit_after_an_abort_is_caught(tmp_path):
    """As the case "commits" of scripts/gpu-check, but with the fault put back."""
    events = [("kill_in_commit", 1)]
    run = train(tmp_path, events, apart=True, commits=True, trusts_queued_results=True)
    assert "Tensor-likes are not close" in run.output
    assert run.failure
    assert not run.reports("verified")


@pytest.mark.slow
def test_survivors_outlive_errors_of_nccl_and_of_a_gpu(tmp_path):
    events = [("network_error", 1), ("kill_in_connecting", 2), ("device_error", 1)]
    run = train(tmp_path, events, closure=True, sets_device=False)
    assert (run.failure, len(run.reports("verified"))) == ("", 3), run.output
    assert "the engine failed: NCCL: simulated error 2" in run.output
    assert "an illegal memory access" in run.output
    assert re.findall(r"worker (\d) on localhost", run.output) == ["2", "1"], run.output
    assert "from the commit" not in run.output


@pytest.mark.slow
def test_an_engines_own_error_is_shown_and_not_retried(tmp_path):
    run = train(tmp_path, [("engine_out_of_memory", 1)])
    assert (run.failure, len(run.reports("verified"))) == ("", 3), run.output
    assert re.search(r"\[1\]<stderr>.*OutOfMemoryError: CUDA out of memory", run.output)
    assert "worker 1 on localhost exited with status 1" in run.output
    assert "the engine failed" not in run.output


def test_gpu_check_fails_with_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTHON", raising=False)
    done = subprocess.run(CHECKOUT / "scripts/gpu-check", capture_output=True, text=True)
    assert done.returncode == 1
    assert "no GPU" in done.stderr


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_doctor_points_to_the_check_where_there_are_gpus(gpus, monkeypatch, capsys):
    facts = {"shoal": "1", "python": "3", "torch": "2", "kernels": "", "cores": 1, "gpus": gpus}
    monkeypatch.setattr(doctor, "_ask", lambda *_: facts | {"engines": {"NCCL": True}})
    monkeypatch.setattr(doctor, "_try_a_job", lambda *_: True)
    doctor.add_arguments(parser := argparse.ArgumentParser())
    assert doctor.main(parser, parser.parse_args([])) == 0
    assert ("scripts/gpu-check" in capsys.readouterr().out) == bool(gpus)


def test_only_the_devices_call_torch_cuda():
    files = [
        path
        for top in ("launcher", "plugins", "runtime")
        for path in (CHECKOUT / top).rglob("*.py")
    ]
    callers = {path.parent for path in files if re.search(r"torch\.cuda\b", path.read_text())}
    assert callers == {CHECKOUT / "runtime/devices"}
