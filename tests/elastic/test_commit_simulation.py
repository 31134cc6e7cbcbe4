"""The commit protocol under seeded schedules. scripts/check-recovery runs more of them."""

import os
from collections import Counter

import pytest

from support.commit_parts import plug_in_shards
from support.commit_simulation import KINDS, CommitSimulation

SCHEDULES = int(os.environ.get("COMMIT_SCHEDULES", "100"))


@pytest.mark.timeout(180 + SCHEDULES // 10)
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_resume_to_one_real_state_and_no_whole_commit_is_lost(kind, monkeypatch):
    plug_in_shards(monkeypatch)
    endings = Counter()
    for seed in range(SCHEDULES):
        try:
            endings[CommitSimulation(seed, kind).run()] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert endings["trained on"] > SCHEDULES / 2
    assert bool(endings["shards lost"]) == (kind == "sharded")
