import re

import pytest

from support.jobs import CHECKOUT


@pytest.mark.slow
def test_consensus_and_least_squares_reach_the_central_answer(jobs):
    for name in ("consensus", "least_squares"):
        job = jobs.start("launch", "-np", "8", "python", CHECKOUT / f"examples/{name}.py").succeed()
        errors = [float(error) for error in re.findall(r"error (\S+)", job.stdout)]
        assert len(errors) == 3
        assert max(errors) < 1e-8


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_decentralized_training_learns_the_digits(jobs):
    flags = ["-np", "4", "--preload=torch,torch._dynamo,sklearn.datasets"]
    script = [CHECKOUT / "examples/train.py", "--optimizer=adapt-then-combine"]
    job = jobs.start("launch", *flags, "python", *script).succeed(timeout=380)
    assert float(re.findall(r"test accuracy: ([\d.]+)%", job.stdout)[0]) >= 97
