"""The commit protocol under seeded schedules. scripts/check-recovery runs more of them."""

import os
from collections import Counter

import pytest

from support.commit_parts import plug_in_shards
from support.commit_simulation import KINDS, CommitSimulation
from support.training_simulation import TrainingSimulation, plug_in_training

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


@pytest.mark.timeout(180 + SCHEDULES // 2)
def test_weights_are_one_processs_through_faults_slow_ranks_and_flipped_bits(monkeypatch):
    plug_in_shards(monkeypatch)
    plug_in_training(monkeypatch)
    flips = slowed = 0
    # In 81, a kill falls at the end of a commit that a later flip must roll back to.
    for seed in {81, *range(SCHEDULES // 4)}:
        try:
            simulation = TrainingSimulation(seed)
            if simulation.run() == "trained on" and (slowdown := simulation.slowdown()):
                assert slowdown < 1.25
                slowed += 1
            assert simulation.findings == simulation.flips
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        flips += simulation.flips
    assert min(flips, slowed) > SCHEDULES / 20
