"""What the coordinator inside `launch` does about silence, and the causes that it gives."""

import pytest

from shoal.runtime.membership import events
from support.simulation import Launch


@pytest.fixture
def launched():
    """Nodes of one slot, with no state directory, on hosts that are not started again."""

    def launch(nodes, minimum=1):
        job = Launch(0, nodes, minimum=minimum, maximum=None, slots=1, state_dir="", lateness=0)
        job.run(rounds=0)
        job.relists = False
        job.wait(2)
        return job

    return launch


def test_nodes_that_all_fall_silent_are_awaited_and_may_return_one_by_one(launched):
    job = launched(3)
    job.cut_off(0, 1, 2)
    job.wait(30)
    assert job.has_said("no word from 0, 1, 2 for 5 s; waiting for up to 40 s, since no other node")
    for id in range(3):
        # What a node found out during the outage must not count against the others.
        job.nodes[id].side, job.nodes[id].said = 0, {"unreachable": {(id + 1) % 3: []}}
        job.wait(1)
    for node in job.nodes.values():
        node.said = {}
    steps = job.steps
    job.wait(10)
    assert (list(job.coordinator.nodes), job.steps - steps) == ([0, 1, 2], 10)
    assert job.has_said("2 is back after 33 s")


def test_the_wait_ends_at_the_elastic_timeout(launched):
    job = launched(2)
    job.cut_off(0, 1)
    job.wait(38)
    assert not job.coordinator.outcome
    job.wait(3)
    assert job.coordinator.outcome.reason.startswith("the training state is lost")
    assert job.coordinator.outcome.reason.endswith("silent for 40 s")


def test_a_node_that_the_job_can_do_without_is_evicted_at_the_heartbeat_timeout(launched):
    job = launched(3, minimum=2)
    job.cut_off(2)
    job.wait(5)
    assert job.has_said("lost 2: silent for 5 s")


def test_nodes_are_awaited_until_others_can_take_their_place(launched):
    job = launched(3, minimum=2)
    job.cut_off(1, 2)
    job.wait(20)
    assert job.has_said("since the others are too few for --min-np")
    assert not job.has_said("lost")
    job.add_node(3, 1)
    job.wait(15)
    assert job.trained.members == [0, 3]


@pytest.mark.parametrize(("silent", "left"), [([1], [0, 2]), ([1, 2], [0, 1, 2])])
def test_a_node_is_awaited_if_it_has_the_only_copy_of_a_shard(launched, silent, left):
    job = launched(3)
    for id, node in job.nodes.items():
        node.said = {"parts": [id, (id - 1) % 3], "part_count": 3}
    job.wait(1)
    job.cut_off(*silent)
    job.wait(20)
    assert list(job.coordinator.nodes) == left


def test_each_generation_has_its_real_cause(launched):
    job = launched(3)
    seen = {}

    def causes_after(rounds=25):
        earlier = len(seen)
        for _ in range(rounds):
            job.wait(1)
            seen[job.trained.number] = job.trained.cause, job.trained.drained
        return list(seen.values())[earlier:]

    causes_after(1)
    job.remove(job.nodes[2], says_farewell=True)
    assert causes_after() == [("fault", "")]
    job.add_node(3, 1)
    assert causes_after() == [("replacement", "")]
    job.add_node(4, 1)
    assert causes_after() == [("resize", "")]
    job.nodes[0].member.is_preempted = True
    assert causes_after() == [("drain", "0")]
    job.events.append(events.Resize(2))
    assert causes_after() == [("resize", "")]
