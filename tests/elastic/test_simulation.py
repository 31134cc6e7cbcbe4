"""The coordinator under seeded schedules. scripts/check-recovery runs many more of them."""

import os

import pytest

from shoal.runtime.elastic.staff import Staff
from support.simulation import Simulation

SCHEDULES = int(os.environ.get("SCHEDULES", "500"))


def run_schedule(seed, nodes, rounds):
    try:
        Simulation(seed, nodes).run(rounds)
    except AssertionError as error:
        error.add_note(f"seed {seed}, {nodes} nodes")
        raise


@pytest.mark.timeout(180 + SCHEDULES // 10)
def test_one_generation_trains_at_a_time_and_training_goes_on_once_faults_stop():
    for seed in range(SCHEDULES):
        run_schedule(seed, nodes=1 + seed % 6, rounds=50)


@pytest.mark.parametrize("nodes", [64, 1024])
def test_large_jobs(nodes):
    for seed in range(1 + SCHEDULES // (2 * nodes)):
        run_schedule(seed, nodes, rounds=30)


def test_a_survivor_writes_the_snapshots_when_the_job_cannot_go_on_without_their_writer():
    simulation = Simulation(seed=0, nodes=2)
    simulation.run(rounds=0)
    hub, other = (simulation.nodes[id] for id in simulation.trained.members)
    assert not other.directive.saves
    simulation.remove(hub, says_farewell=True)
    for _ in range(2):
        simulation.advance()
    assert other.directive.saves


def test_a_worker_that_missed_the_start_cannot_fail_a_job_that_finishes():
    staff = Staff("a")
    staff.want({0: 0, 1: 1})
    punctual, slow = staff.hire(now=0)
    punctual.phase = "waiting"
    staff.seat([0])
    assert staff.note_exit(0, 0, b"", now=1) is None
    staff.is_finishing = True
    assert staff.surplus() == [slow]
    staff.note_exit(1, 1, b"", now=1)
    assert staff.failure is None
