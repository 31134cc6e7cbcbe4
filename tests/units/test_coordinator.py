import random
import signal

import pytest

from shoal.runtime.control import coordinator as control
from shoal.runtime.control import messages
from shoal.runtime.control.coordinator import Coordinator, Outcome, Reported, Send, Tick
from shoal.runtime.control.messages import Exited, Joined, Register, Settings
from shoal.runtime.control.ranks import RankTable, describe_ranks


def started(slots):
    coordinator = Coordinator(RankTable.filling(slots), Settings(), 0)
    for node in range(len(slots)):
        coordinator.handle(Reported(node, Register(free_port=1)), 0)
    return coordinator


def test_a_daemon_that_never_registers_ends_the_job():
    coordinator = Coordinator(RankTable.filling([2]), Settings(start_timeout=7), 100)
    assert coordinator.deadline == 107
    assert coordinator.handle(Tick(), 106) == []
    (outcome,) = coordinator.handle(Tick(), 107)
    assert outcome.status == 1
    assert "did not start within 7 s" in outcome.reason


def test_a_culprit_that_lives_on_is_waited_for_only_so_long():
    coordinator = started([2])
    assert coordinator.handle(Reported(0, Exited(0, 1, b"lost", culprit=1)), 10) == []
    actions = coordinator.handle(Tick(), coordinator.deadline)
    assert actions == [Send(0, messages.Stop(signal.SIGTERM))]
    outcome = coordinator.handle(Reported(0, Exited(1, -15)), 16)[-1]
    assert outcome == Outcome(1, "rank 0 failed first: it exited with status 1", b"lost")


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_any_schedule_ends_once_with_the_right_status(first_seed):
    for seed in range(first_seed, first_seed + 500):
        choices = random.Random(seed)
        slots = [choices.randint(1, 3) for _ in range(choices.randint(1, 3))]
        table, coordinator = RankTable.filling(slots), started(slots)
        statuses = [choices.choice([0, 0, 0, 0, 3, -9]) for _ in range(table.size)]
        scripts = [
            [Joined(rank)] * (choices.random() < 0.9)
            + [Exited(rank, status, culprit=choices.choice([None, *range(table.size)]))]
            for rank, status in enumerate(statuses)
        ]
        actions, now, joined = [], 0.0, set()
        while any(scripts):
            now += choices.expovariate(0.5)
            while (due := coordinator.deadline) is not None and due <= now:
                actions += coordinator.handle(Tick(), due)
            report = choices.choice([script for script in scripts if script]).pop(0)
            joined |= {report.rank} if isinstance(report, Joined) else set()
            new = coordinator.handle(Reported(table.node_of(report.rank), report), now)
            if any(isinstance(getattr(action, "order", 0), messages.Generation) for action in new):
                assert len(joined) == table.size, seed
            actions += new
        assert [a for a in actions if isinstance(a, Outcome)] == actions[-1:], seed
        allowed = {{3: 3, -9: 137}[status] for status in statuses if status} or {0}
        assert actions[-1].status in allowed, seed
        assert coordinator.handle(control.Signalled(signal.SIGINT), now) == []


def test_positions_on_unequal_nodes():
    position = RankTable.filling([2, 1, 3]).position(4)
    assert (position.local_rank, position.local_size) == (1, 3)
    assert (position.machine_rank, position.machine_size) == (2, 3)
    assert (position.cross_rank, position.cross_size) == (1, 2)


def test_describe_ranks():
    assert describe_ranks([3]) == "rank 3"
    assert describe_ranks({9, 0, 1, 2, 5, 6}) == "ranks 0-2, 5, 6, 9"
