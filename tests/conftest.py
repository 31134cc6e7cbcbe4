import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support.jobs import Jobs
from support.network import Lab
from support.ranks import RankPools
from support.training import Training

# Jobs call `launch` and `python` by name, as users do.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
# For the tests that import Keras themselves. TensorFlow, its default, takes longest to load.
os.environ["KERAS_BACKEND"] = "jax"
# Or each of the thousands of processes would compile Shoal anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def jobs(tmp_path):
    """Starts jobs, and fails the test if any of them leaves something behind."""
    started = Jobs(tmp_path)
    yield started
    started.clean_up()


@pytest.fixture(scope="session")
def rank_pools(tmp_path_factory):
    pools = RankPools(tmp_path_factory.mktemp("pools"))
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def lab():
    """Hosts in network namespaces. CI must be able to make them."""
    if reason := Lab.why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Lab() as made:
        yield made


@pytest.fixture
def training(jobs):
    return Training(jobs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests on one layout run together in one process, so that its job starts only once."""

    def shared(item):
        if "rank_pools" in item.fixturenames:
            return str(item.callspec.params["layout"])
        return "lab" if "lab" in item.fixturenames else ""

    items.sort(key=shared)
    for item in filter(shared, items):
        item.add_marker(pytest.mark.xdist_group(shared(item)))
