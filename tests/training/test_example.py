import re

import pytest

from support.jobs import CHECKOUT, wait_until


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 16))])
def test_the_example_reaches_97_percent(jobs, ranks):
    launcher = ["launch", "-np", str(ranks)] if ranks > 1 else []
    launcher += ["--min-np=2", "--preload=torch,sklearn.datasets"] if ranks == 16 else []
    job = jobs.start(*launcher, "python", CHECKOUT / "examples/train.py").succeed(timeout=380)
    (accuracy,) = re.findall(rf"test accuracy: ([\d.]+)% on {ranks} rank", job.stdout)
    assert float(accuracy) >= 97
    assert "100%" in job.stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["--sharded --bfloat16", "--no-bfloat16"])
def test_fine_tuning_survives_a_kill(jobs, kind):
    flags = f"{kind} --steps 6 --batch-size 4 --micro-batch 1 --context 16 --output tuned".split()
    script = CHECKOUT / "examples" / "finetune.py"
    job = jobs.start(
        "launch", "-np", "2", "--min-np", "1", "--commit-interval", "0", script, *flags
    )
    wait_until(lambda: "step 3 " in job.stdout or job.process.poll(), lambda: job.stderr, 400)
    job.worker(1).kill()
    job.succeed(400)
    assert "after a fault" in job.stderr
    steps = re.findall(r"step (\d) ", job.stdout)
    assert list(dict.fromkeys(steps)) == list("123456")
    assert steps.count("2") == 1  # It was committed before the kill. Later ones may be done again.
    before, after = map(float, re.findall(r"held-out loss \w+: (.*)", job.stdout))
    assert after < before
    assert (jobs.folder / "tuned" / "model.safetensors").exists()
