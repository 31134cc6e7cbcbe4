import random
import signal

import pytest

from shoal.runtime.base.ranks import RankTable, describe_ranks
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership.fixed_coordinator import (
    Coordinator,
    JobResult,
    NodeLost,
    Reported,
    Send,
    Signalled,
    Tick,
)
from shoal.runtime.protocol import control
from shoal.runtime.protocol.control import Contact, Exited, Ready, RegisterDaemon, RegisterWorker
from shoal.runtime.protocol.stdio import Notice


def make(slots, now=0, **settings):
    return Coordinator(RankTable.filling(slots), "abc"[: len(slots)], Settings(**settings), "", now)


def register(coordinator, node):
    contact = Contact(["10.0.0.1", "10.0.1.1"], 1, b"", 2, b"", "machine")
    return coordinator.handle(Reported(node, RegisterDaemon(contact)), 0)


def make_ready(coordinator, nodes):
    ready = Ready([["10.0.1.1"]] * nodes, free_port=1)
    return [coordinator.handle(Reported(node, ready), 0) for node in range(nodes)][-1]


def started(slots, **settings):
    coordinator = make(slots, **settings)
    for node in range(len(slots)):
        register(coordinator, node)
    assert make_ready(coordinator, len(slots))[-1].order.table.size == sum(slots)
    return coordinator


def test_every_host_that_fails_to_start_is_named():
    coordinator = make([1, 1, 1], now=100, start_timeout=7)
    assert coordinator.handle(NodeLost(2, "refused"), 101) == [Notice("c: refused")]
    assert register(coordinator, 0) == []
    assert coordinator.deadline == 107
    assert coordinator.handle(Tick(), 106) == []
    outcome = coordinator.handle(Tick(), 107)[-1]
    assert outcome == JobResult(1, "b: its daemon did not start within 7 s\nc: refused")


def test_a_silent_node_does_not_hold_up_the_end():
    coordinator = started([1, 1])
    coordinator.handle(Reported(0, Exited(0, 3)), 10)
    notice, *_, outcome = coordinator.handle(Tick(), coordinator.deadline)
    assert (notice.text, outcome.status) == ("b has not confirmed that it stopped", 3)
    assert [coordinator.is_in_touch(node) for node in range(2)] == [True, False]


def test_restarts_are_counted_and_a_signal_ends_them():
    coordinator = started([1], max_restarts=5)
    for restarts in (1, 2):
        actions = coordinator.handle(Reported(0, Exited(0, 3)), 0)
        assert isinstance(actions[-1].order, control.Prepare)
        assert make_ready(coordinator, 1)[-1].order.restarts == restarts
    coordinator.handle(Signalled(signal.SIGTERM), 0)
    assert coordinator.handle(Reported(0, Exited(0, -15)), 0)[-1].status == 143


def test_a_culprit_that_lives_on_is_waited_for_only_so_long():
    coordinator = started([2])
    assert coordinator.handle(Reported(0, Exited(0, 1, b"lost", culprit=1)), 10) == []
    actions = coordinator.handle(Tick(), coordinator.deadline)
    assert actions == [Send(0, control.Stop(signal.SIGTERM))]
    outcome = coordinator.handle(Reported(0, Exited(1, -15)), 16)[-1]
    assert outcome == JobResult(1, "rank 0 failed first: it exited with status 1", b"lost")


@pytest.mark.parametrize("first_seed", range(0, 2000, 500))
def test_any_schedule_ends_once_with_the_right_status(first_seed):
    for seed in range(first_seed, first_seed + 500):
        choices = random.Random(seed)
        slots = [choices.randint(1, 3) for _ in range(choices.randint(1, 3))]
        table, coordinator = RankTable.filling(slots), started(slots)
        statuses = [choices.choice([0, 0, 0, 0, 3, -9]) for _ in range(table.size)]
        scripts = [
            [RegisterWorker(rank)] * (choices.random() < 0.9)
            + [Exited(rank, status, culprit=choices.choice([None, *range(table.size)]))]
            for rank, status in enumerate(statuses)
        ]
        actions, now, joined = [], 0.0, set()
        while any(scripts):
            now += choices.expovariate(0.5)
            while (due := coordinator.deadline) is not None and due <= now:
                actions += coordinator.handle(Tick(), due)
            report = choices.choice([script for script in scripts if script]).pop(0)
            joined |= {report.rank} if isinstance(report, RegisterWorker) else set()
            new = coordinator.handle(Reported(table.node_of(report.rank), report), now)
            if any(isinstance(getattr(action, "order", 0), control.Generation) for action in new):
                assert len(joined) == table.size, seed
            actions += new
        assert [a for a in actions if isinstance(a, JobResult)] == actions[-1:], seed
        allowed = {{3: 3, -9: 137}[status] for status in statuses if status} or {0}
        assert actions[-1].status in allowed, seed
        assert coordinator.handle(Signalled(signal.SIGINT), now) == []


def test_positions_on_unequal_nodes():
    position = RankTable.filling([2, 1, 3]).position(4)
    assert (position.local_rank, position.local_size) == (1, 3)
    assert (position.machine_rank, position.machine_size) == (2, 3)
    assert (position.cross_rank, position.cross_size) == (1, 2)


def test_describe_ranks():
    assert describe_ranks([3]) == "rank 3"
    assert describe_ranks({9, 0, 1, 2, 5, 6}) == "ranks 0-2, 5, 6, 9"
