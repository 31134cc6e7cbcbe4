"""Whom the hang watch blames, and when."""

import math

import pytest

from shoal.runtime.base.settings import read_settings
from shoal.runtime.membership.health import HangWatch
from shoal.runtime.protocol.inspection import Delay, RankVitals, Vitals

TIMEOUT = 20


class Watched:
    """A job on one node, which is looked at every second."""

    def __init__(self, size=3, can_replace=True):
        self.watch, self.now, self.generation = HangWatch(TIMEOUT, can_replace), 0, 1
        self.steps, self.waited, self.delays = [0] * size, [0] * size, {}

    def run(self, seconds, waits=(), blocked=(), stepping=(), stopped=(), is_regrouping=False):
        """Returns the findings. Each wait has a description and the ranks that it lacks."""
        findings = []
        for _ in range(seconds):
            self.now += 1
            ranks = []
            for rank in range(len(self.steps)):
                self.steps[rank] += rank in stepping
                self.waited[rank] += rank in blocked
                counters, delay = (
                    (self.steps[rank], self.waited[rank]),
                    self.delays.get(rank, Delay()),
                )
                ranks.append(RankVitals(rank, 0, *counters, 0, 0, rank in stopped, delay=delay))
            listed = [(hash(what), what, missing) for what, missing in waits]
            node = Vitals(0, "a", self.generation, self.now, ranks, listed, is_regrouping)
            findings.append(self.watch.observe({0: node}, self.now, is_regrouping))
        return list(filter(None, findings))


def test_a_warning_comes_at_half_the_timeout_and_the_verdict_at_its_end():
    job, stall = Watched(), {"waits": [("x", [1])], "blocked": [0, 2]}
    assert job.run(10, **stall) == []
    (warning,) = job.run(10, **stall)
    assert (warning.hung, "waited 10 s for rank 1" in warning.text) == ((), True)
    (verdict,) = job.run(1, **stall)
    assert (verdict.hung, verdict.is_fatal) == ((1,), False)
    assert verdict.text == "rank 1 on a hung: the others waited 20 s in x"


@pytest.mark.parametrize("blocked", [[0, 1], [0], []])
def test_the_end_of_a_chain_is_blamed_whether_the_others_block_or_poll(blocked):
    job, first = Watched(), ("x on rank 0", [1])
    job.run(5, [first], blocked=blocked[:1])
    findings = job.run(40, [first, ("y on rank 1", [2])], blocked)
    assert [each.hung for each in findings if each.shown] == [(2,)]


def test_a_hung_rank_is_blamed_though_it_has_an_operation_under_way():
    findings = Watched().run(21, [("x", [1]), ("early", [0, 2])], blocked=[0, 2])
    assert (findings[-1].hung, findings[-1].is_fatal) == ((1,), False)


@pytest.mark.parametrize("blocked", [[0, 1, 2], []])
def test_ranks_in_different_collectives_end_the_job(blocked):
    finding = Watched().run(60, [("x", [1]), ("y", [0, 2])], blocked)[-1]
    assert (finding.is_fatal, finding.shown) == (True, (0, 1, 2))
    assert finding.text.endswith("20 s for each other\n  x lacks rank 1\n  y lacks ranks 0, 2")


def test_a_rank_that_trains_on_may_be_awaited_for_ever():
    assert Watched().run(100, [("join()", [1])], blocked=[0, 2], stepping=[1]) == []


def test_a_standstill_is_reported_once_and_ends_nothing():
    (finding,) = Watched().run(100)
    assert (finding.shown, finding.hung, finding.is_fatal) == ((0, 1, 2), (), False)


def test_a_declared_delay_has_its_own_limit_and_its_end_starts_the_count_again():
    job, stall = Watched(), {"waits": [("x", [0])], "blocked": [1, 2]}
    job.delays[0] = Delay(math.inf, 1)
    assert job.run(100, **stall) == []
    job.delays[0] = Delay(50, 2)
    assert not any(each.hung for each in job.run(50, **stall))
    assert job.run(1, **stall)[0].hung == (0,)


def test_a_rank_that_does_not_come_to_regroup_hangs():
    assert Watched(size=1).run(21, is_regrouping=True)[-1].hung == (0,)


def test_time_in_which_the_job_was_paused_or_out_of_sight_does_not_count():
    job, waits = Watched(can_replace=False), [("x", [1])]
    job.run(2, waits, blocked=[0, 2])
    assert job.run(100, waits, stopped=[0, 1, 2]) == []
    job.now += 1000
    assert job.run(2, waits, blocked=[0, 2]) == []
    assert job.run(20, waits, blocked=[0, 2], stopped=[1])[-1].is_fatal


@pytest.mark.parametrize(("between", "is_fatal"), [(TIMEOUT - 5, True), (TIMEOUT + 5, False)])
def test_three_hangs_in_a_row_end_the_job(between, is_fatal):
    job, verdicts = Watched(), []
    for job.generation in (1, 2, 3):
        job.run(between, stepping=[0, 1, 2])
        verdicts.append(job.run(21, [("x", [1])], blocked=[0, 2])[-1].is_fatal)
    assert verdicts == [False, False, is_fatal]


@pytest.mark.parametrize("variable", ["STALL_SHUTDOWN_TIME_SECONDS", "STALL_CHECK_DISABLE"])
def test_a_choice_about_stalls_overrides_the_default_but_not_a_given_timeout(variable):
    chosen = {f"HOROVOD_{variable}": "1"}
    assert (read_settings({}).hang_timeout, read_settings(chosen).hang_timeout) == (1800, 0)
    assert read_settings(chosen | {"SHOAL_HANG_TIMEOUT": "9"}).hang_timeout == 9
