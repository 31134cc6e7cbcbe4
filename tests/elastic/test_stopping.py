"""A job that must stop in mid-step saves the last finished one, or says what is lost."""

import json
import os
import re
import signal

import pytest

# From step 40 on, the files say what a step does between its backward pass and its update.
HOOK = """while state.steps >= 40 and os.path.exists("stuck"):
        if os.path.exists("meddle"):
            layer.weight.data.mul_(2)
        open("waiting", "w").close()
        time.sleep(1000)
    if state.steps >= 40 and os.path.exists("slow"):
        time.sleep(0.7)"""
FLAGS = "--state-dir state --commit-interval 1000"
# A model this large is not copied after each step.
WIDE = 32_000


def stop_when_stuck(training, flags, *files, **options):
    for name in ("stuck", *files):
        (training.folder / name).touch()
    job = training.launch(f"{flags} --grace-period 4", hook=HOOK, **options)
    training.wait_for_file(job, "waiting")
    job.process.terminate()
    job.wait()
    for name in ("stuck", "waiting", *files):
        (training.folder / name).unlink()
    return job


@pytest.mark.slow
def test_the_last_finished_step_is_saved_though_the_next_never_ends(training, jobs):
    job = stop_when_stuck(training, f"-np 2 {FLAGS} --event-log log", width=WIDE)
    assert job.wait() == 75
    assert re.fullmatch(
        r"stopped by SIGTERM .*; step 40 is saved in \S+/state/commit-\S+\n", job.report
    )
    *events, end = map(json.loads, (jobs.folder / "log").read_text().splitlines())
    snapshots = [each for each in events if each["event"] == "snapshot"]
    assert (snapshots[-1]["step"], end["reason"]) == (40, job.report.strip())
    jobs.start("shoal", "report", "log").succeed()
    assert re.search(
        r"<dt>Saved</dt><dd>step 40, [\d,.]+ m?s old", (jobs.folder / "report.html").read_text()
    )

    # Steps that turn slow would take long to agree on a commit.
    job = training.launch(f"-np 1 {FLAGS} --grace-period 4", hook=HOOK, width=WIDE)
    training.wait_for_steps(job, 1, count=20)
    shown = jobs.start("shoal", "status", f"--job={job.process.pid}").succeed()
    assert re.search(r"step 40 was saved \d+ s ago, in \S+/state/commit-", shown.stdout)
    (jobs.folder / "slow").touch()
    job.process.terminate()
    assert job.wait() == 75
    assert f"; step {training.steps()[-1][0]} is saved in" in job.report
    training.finish(training.launch(f"-np 2 {FLAGS}", width=WIDE), size=2)
    assert training.repeated_steps() == 0


def test_weights_that_have_changed_since_the_step_are_not_saved_and_the_job_says_so(training):
    job = stop_when_stuck(training, f"-np 1 {FLAGS}", "meddle", width=WIDE)
    assert job.wait() == 74
    assert "; steps 1 to 40 are not saved, since no commit could be made in time; " in job.report
    training.finish(training.launch(f"-np 1 {FLAGS}", width=WIDE), size=1)


@pytest.mark.slow
def test_shards_cannot_be_saved_in_mid_step_and_the_job_says_so(training):
    job = stop_when_stuck(training, f"-np 2 {FLAGS}", kind="ShardedOptimizer")
    assert (job.wait(), "steps 1 to 40 are not saved" in job.report) == (74, True)


@pytest.mark.slow
def test_a_drain_does_not_wait_for_a_step_that_outlasts_the_grace_period(training, jobs):
    hook = """while state.steps == 40 and hvd.size() == 2 and not os.path.exists("go"):
        open("waiting", "w").close()
        time.sleep(0.01)"""
    flags = "--min-np 1 -H 127.0.0.1:1,127.0.0.2:1 --commit-interval 1000 --grace-period 2"
    job = training.launch(f"{flags} --blacklist-cooldown-range 1000 1000", hook=hook)
    training.wait_for_file(job, "waiting")
    os.kill(training.member(job, 0)[1], signal.SIGTERM)
    job.wait_for("lost 127.0.0.1")
    (jobs.folder / "go").touch()
    job.wait_for("training on 1 rank after a drain of 127.0.0.1")
    training.finish(job, size=1)
    assert training.repeated_steps() == 0


def test_a_script_that_fails_after_training_ends_the_job_with_its_traceback(jobs):
    source = """
        import shoal.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            print("training")
            state.noise = os.urandom(8)

        train(hvd.elastic.ObjectState(noise=b""))
        assert hvd.rank() == 0, "no room for the model"
        hvd.barrier()
    """
    job = jobs.launch(2, source, "--min-np=1", "--preload=torch")
    assert job.wait() == 1
    assert "AssertionError: no room for the model" in job.report
    assert job.stdout.count("training") == 2
