"""The coordinator and its nodes under seeded schedules. scripts/check-recovery runs more."""

import os

import pytest

from shoal.runtime.membership import events
from shoal.runtime.membership.worker_slots import WorkerSlots
from shoal.runtime.protocol.requests import Stage
from support.simulation import HANG_TIMEOUT, Launch, Standalone

SCHEDULES = int(os.environ.get("SCHEDULES", "500"))


def run_schedule(seed, nodes, rounds):
    try:
        (Launch if seed // 6 % 2 else Standalone)(seed, nodes).run(rounds)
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
    simulation = Standalone(seed=0, nodes=2)
    simulation.run(rounds=0)
    hub, other = (simulation.nodes[id] for id in simulation.trained.members)
    assert not other.member.directive.saves
    simulation.remove(hub, says_farewell=True)
    for _ in range(2):
        simulation.advance()
    assert other.member.directive.saves


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_rank_that_hangs_is_replaced_and_those_in_the_chain_behind_it_are_not(victim):
    job = Launch(seed=0, nodes=3, slots=1, maximum=None, lateness=0, has_hangs=True)
    job.run(rounds=0)
    job.afflict(job.nodes[job.trained.members[victim]], "hang")
    steps = job.steps
    job.wait(HANG_TIMEOUT)
    assert job.steps == steps
    job.wait(15)
    assert job.has_said(f"rank {victim} on ")
    assert (job.steps > steps, job.is_at_full_strength()) == (True, True)


def test_a_worker_that_missed_the_start_cannot_fail_a_job_that_finishes():
    worker_slots = WorkerSlots("a")
    worker_slots.want({0: 0, 1: 1})
    punctual, slow = worker_slots.fill(now=0)
    punctual.phase = "waiting"
    worker_slots.seat([0])
    assert worker_slots.note_exit(0, 0, b"", now=1) is None
    worker_slots.is_finishing = True
    assert worker_slots.surplus() == [slow]
    worker_slots.note_exit(1, 1, b"", now=1)
    assert worker_slots.failure is None


def test_the_survivors_go_on_before_a_dead_workers_process_has_gone():
    worker_slots = WorkerSlots("a")
    worker_slots.want({0: 0, 1: 1})
    survivor, victim = slots = worker_slots.fill(now=0)
    for slot in slots:
        slot.phase = "waiting"
    worker_slots.seat([0, 1])
    assert not worker_slots.note_death(1)  # It may only be ending its script.
    worker_slots.note(Stage(1, "entered"), 1)
    assert (worker_slots.note_death(1), worker_slots.is_broken) == (True, True)
    survivor.phase = "waiting"
    assert worker_slots.seat([0]) == ([survivor], [])
    assert "killed by SIGKILL" in worker_slots.note_exit(1, -9, b"", now=1).reason
    assert (worker_slots.failure, worker_slots.is_broken, victim.phase) == (None, False, "down")


def test_a_lone_node_that_is_listed_again_is_no_longer_drained():
    simulation = Standalone(seed=0, nodes=1)
    simulation.run(rounds=0)
    ((id, node),) = simulation.nodes.items()
    for event in (events.Drain(id), events.Expected(id, str(id), node.capacity)):
        simulation.events.append(event)
        for _ in range(5):
            simulation.advance()
        assert node.member.directive.leave == isinstance(event, events.Drain)
    assert len(node.members) == node.capacity
