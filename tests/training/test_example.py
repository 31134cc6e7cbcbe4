import re

import pytest

from support.jobs import CHECKOUT


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [1, 4, 16])
def test_the_example_reaches_97_percent(jobs, ranks):
    launcher = ["launch", "-np", str(ranks)] if ranks > 1 else []
    launcher += ["--min-np=2", "--preload=torch,sklearn.datasets"] if ranks == 16 else []
    job = jobs.start(*launcher, "python", CHECKOUT / "examples/train.py").succeed(timeout=380)
    (accuracy,) = re.findall(rf"test accuracy: ([\d.]+)% on {ranks} rank", job.stdout)
    assert float(accuracy) >= 97
    assert "100%" in job.stderr
