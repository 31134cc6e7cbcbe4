"""Large alltoalls and reducescatters between nodes, which the workers' engines move."""

import types

import numpy as np
import pytest
import torch

import shoal.torch as hvd
from collectives.test_in_place import MIB, inputs_of, launch, loans
from shoal._collectives import session
from shoal.runtime.engines import drain
from support.ranks import logical_nodes, on_ranks
from support.tensors import assert_same_bits, reference_allreduce


@on_ranks("1+1", "1+1+1", "2+1")
def test_any_splits_arrive_whole_among_other_requests():
    size, rank, random = hvd.size(), hvd.rank(), np.random.default_rng(0)
    before, started, lent = loans(), [], 0
    for turn in range(12):
        # A row has 64 KiB. Some ranks get nothing, and some send too little to be lent.
        splits = random.choice([0, 1, 17, 40, 200 if turn < 3 else 20], (size, size))
        lent += (splits.sum(1) >= 16).all()
        started.append((turn, splits))
    assert 0 < lent < 12
    lent += 12 * (len(session.nodes().nodes) == size)

    def rows(turn, source, count):
        return (
            torch.arange(count << 14, dtype=torch.int32).view(count, 1 << 14) * size + source + turn
        )

    handles = {
        turn: (
            hvd.alltoall_async(rows(turn, rank, splits[rank].sum() + 1), splits[rank], str(turn)),
            hvd.allreduce_async(torch.full((MIB,), turn), name=str(turn), op=hvd.Sum),
        )
        for turn, splits in started[:: (-1) ** rank]
    }
    for turn, splits in started:
        (received, counts), total = map(hvd.synchronize, handles[turn])
        ends = splits.cumsum(1)[:, rank]
        sent = [rows(turn, r, ends[r])[ends[r] - splits[r, rank] :] for r in range(size)]
        assert torch.equal(received, torch.cat(sent))
        assert counts.tolist() == splits[:, rank].tolist()
        assert (total == size * turn).all()
    assert loans() - before == lent


@on_ranks("1+1", "1+1+1", "2+1")
def test_reducescatter_gives_the_bits_of_a_sum_in_rank_order():
    size, rank, before = hvd.size(), hvd.rank(), loans()
    cases = [(torch.float32, 21 * MIB + 4), (torch.bfloat16, MIB + 2), (torch.int64, 3 * MIB + 8)]
    for dtype, length in cases:
        inputs = inputs_of(length // dtype.itemsize, dtype)
        for op in (hvd.Sum, hvd.Average):
            share = hvd.reducescatter(inputs[rank], op=op, prescale_factor=2)
            assert_same_bits(share, reference_allreduce(inputs, op, 2).tensor_split(size)[rank])
    only_row = hvd.reducescatter(torch.ones(1, MIB), op=hvd.Sum)
    assert torch.equal(only_row, torch.full((int(rank == 0), MIB), size * 1.0))
    assert loans() - before == 2 * len(cases) + 1


@on_ranks("1+1", "1+1+1", "2+1")
def test_a_mismatch_and_a_join_raise_and_leave_it_in_step():
    rank, large = hvd.rank(), torch.ones(6, MIB // 8)
    for call, words in [
        (lambda: hvd.alltoall(large.int() if rank else large), "dtype"),
        (lambda: hvd.alltoall(large.view(-1, 2) if rank else large), "shape"),
        (lambda: hvd.reducescatter(large[:3] if rank else large), "shape"),
        (lambda: hvd.reducescatter(large[:, :1] if rank else large), "shape"),
        (lambda: (hvd.reducescatter if rank else hvd.alltoall)(large), "alltoall"),
        (lambda: (hvd.allreduce if rank else hvd.alltoall)(large), "allreduce"),
    ]:
        with pytest.raises(hvd.MismatchError, match=words):
            call()
        assert torch.equal(hvd.alltoall(large), large)
    if rank:
        with pytest.raises(hvd.MismatchError, match="join"):
            hvd.alltoall(large)
    hvd.join()
    assert torch.equal(hvd.reducescatter(large), large[: 6 // hvd.size()])


def test_a_rank_without_torch_keeps_them_point_to_point(jobs):
    source = """
        if rank != 1:
            import torch
        from shoal._collectives import dealing, session
        sh.init()
        received, _ = sh.synchronize(dealing.alltoall_async(np.full(3 * 10**5, rank)))
        assert np.unique(received).tolist() == [0, 1, 2]
        print(max(session.queue.segment.loan_counts()[1]))
    """
    job = jobs.launch(3, source, "-H", logical_nodes([2, 1])).succeed()
    assert [job.lines(rank) for rank in range(3)] == [["0"]] * 3


def test_a_rank_may_leave_while_its_peers_are_still_receiving(jobs):
    source = """
    from shoal.runtime.engines import deals
    move = deals.Deals._move

    def move_late(*arguments):
        # As a slow link would. The engines' watch meanwhile finds the leaver's connections closed.
        time.sleep(1.0 * (rank != leaver))
        move(*arguments)

    deals.Deals._move = move_late
    for leaver in (0, 2):
        hvd.init()
        # It keeps all of its own, and so needs no peer once they have agreed.
        splits = [(rank == leaver) == (each == leaver) for each in range(3)]
        received, _ = hvd.alltoall(torch.full((sum(splits), 1 << 20), rank), list(map(int, splits)))
        assert received.unique().tolist() == [each for each in range(3) if splits[each]]
        assert session.queue.segment.loan_counts()[1][hvd.local_rank()] == 1
        hvd.shutdown()
    """
    assert launch(jobs, [2, 1], source).succeed().stderr == ""


def test_a_drain_lasts_for_as_long_as_its_transfer_gets_on(monkeypatch):
    now, progress = 0, 0
    monkeypatch.setattr(drain, "time", types.SimpleNamespace(monotonic=lambda: now))
    waiting = drain.Drain(lambda: progress)
    for now in range(0, 100, 9):
        progress = now
        assert not waiting.is_stuck()
    now += 10
    assert waiting.is_stuck()
