"""Notices and SIGTERM: the job commits, saves, and resumes with nothing redone."""

import contextlib

import psutil
import pytest


@pytest.mark.slow
def test_sigterm_saves_and_exits_75_and_the_same_command_resumes_at_any_size(training, jobs):
    flags = "--state-dir state --commit-interval 1000 --grace-period 30"
    job = training.launch(f"-np 2 {flags}", loaders=1)
    training.wait_for_steps(job, 2)
    job.process.terminate()
    assert job.wait() == 75
    newest = max((jobs.folder / "state").glob("commit-*"))
    saved = f"step {training.steps()[-1][0]} is saved in {newest}"
    assert job.report == f"stopped by SIGTERM before training had finished; {saved}\n"

    # As Slurm does it, and the loaders' processes get it too.
    job = training.launch(f"-H 127.0.0.1:2,127.0.0.2:1 {flags}", loaders=1)
    training.wait_for_steps(job, 3)
    for process in job.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert job.wait() == 75

    job = jobs.start(*training.command(), env={"SHOAL_STATE_DIR": f"file://{jobs.folder}/state"})
    training.wait_for_steps(job, 1)
    job.process.terminate()
    assert job.wait() == 75
    assert job.report.startswith(f"step {training.steps()[-1][0]} is saved in ")
    assert training.repeated_steps() == 0

    job = training.launch(f"-np 1 {flags} --commit-interval 0")
    training.wait_for_steps(job, 1)
    assert training.repeated_steps() == 0
    job.kill()
    training.finish(training.launch(f"-np 2 {flags}"), size=2)
