from types import SimpleNamespace

import pytest

from shoal.runtime.base.settings import Settings
from shoal.runtime.engines.lateness import LatenessWatch
from shoal.runtime.engines.ledger import Entry


def plan(has_started):
    return Entry(7, 'allreduce "w"', SimpleNamespace(query=lambda: has_started), opened_at=0)


def test_a_wait_for_other_ranks_blames_nobody_and_ends_at_twice_the_hang_timeout(capsys):
    blamed = []
    watch = LatenessWatch(Settings(hang_timeout=50), lambda *what: blamed.append(what))
    assert [watch.observe(plan(True), now) for now in (0, 61, 99)] == [0, 61, 99]
    assert capsys.readouterr().err.count("stall warning") == 1
    with pytest.raises(TimeoutError, match='waited 100 s for other ranks in allreduce "w"'):
        watch.observe(plan(True), 100)
    assert blamed == []


def test_a_rank_blames_itself_until_its_gpu_has_reached_the_plan():
    blamed = []
    watch = LatenessWatch(Settings(), lambda number, what: blamed.append(number))
    for now, has_started in enumerate([False, False, False, True]):
        watch.observe(plan(has_started), now)
    assert blamed == [7, 0]
