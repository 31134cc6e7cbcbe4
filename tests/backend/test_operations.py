"""Each torch.distributed call gives what it gives on Gloo."""

import contextlib
import gc
import io
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from collectives.test_in_place import loans
from torch.distributed import ReduceOp
from torch.testing import assert_close

import shoal.torch as hvd
from backend.groups import backends
from support.jobs import wait_until
from support.ranks import on_ranks

# It can neither average nor scatter a list, which test_what_gloo_lacks checks on every release, and
# its reduce-scatter sums whatever the operation.
GLOO_IS_OLD = torch.__version__ < "2.10"


def run_everything(group, width, dtype):
    rank, size = group.rank(), group.size()
    last, on = dist.get_global_rank(group, size - 1), {"group": group}

    def fresh(rows=size):
        return (torch.arange(rows * width).view(rows, width) % 5 + rank).to(dtype)

    def blanks():
        return list(torch.zeros(size, size, width, dtype=dtype))

    ops = [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT]
    if not dtype.is_floating_point:
        ops += [ReduceOp.BOR, ReduceOp.BXOR]
    elif not GLOO_IS_OLD:
        ops += [ReduceOp.AVG]
    for op in ops:
        dist.all_reduce(tensor := fresh(), op, **on)
        dist.reduce_scatter_tensor(share := fresh(1), fresh(), op, **on)
        is_unreliable = GLOO_IS_OLD and dist.get_backend(group) == "gloo"
        yield tensor, tensor[rank : rank + 1] if is_unreliable else share
    dist.all_reduce_coalesced(pair := [fresh(), fresh(1)], **on)
    dist.reduce(reduced := fresh(), last, **on)
    dist.broadcast(tensor := fresh(), last, **on)
    yield pair, reduced * (rank == size - 1), tensor
    dist.all_gather(parts := blanks(), fresh(), **on)
    dist.all_gather_into_tensor(whole := fresh(), whole[rank : rank + 1], **on)
    dist.distributed_c10d._all_gather_base(older := fresh(), older[rank : rank + 1], **on)
    share = fresh(1)[0]
    if not GLOO_IS_OLD:
        dist.reduce_scatter(share, list(fresh()), **on)
    dist.all_gather_coalesced(
        pairs := [[fresh(), fresh()] for _ in range(size)], [fresh(), fresh() + 1], **on
    )
    yield parts, whole, older, share, pairs
    dist.all_to_all_single(even := fresh(), fresh(), **on)
    dist.all_to_all_single(
        uneven := fresh(size * rank),
        fresh(sum(range(size))),
        [rank] * size,
        list(range(size)),
        **on,
    )
    dist.gather(
        fresh(), (gathered := blanks()) if rank == size - 1 else (gathered := None), last, **on
    )
    dist.scatter(dealt := fresh(1)[0], list(fresh()) if rank == size - 1 else None, last, **on)
    yield even, uneven, gathered, dealt
    dist.all_reduce(sparse := fresh().to_sparse(), **on)
    dist.all_gather_object(objects := [None] * size, rank, **on)
    dist.barrier(**on)
    yield sparse.to_dense(), objects


@on_ranks(1, 3, "2+1", "2+2", "2 gloo-workers")
def test_collectives_match_gloos():
    pairs = [backends()]
    if dist.get_world_size() > 2:
        pairs.append([dist.new_group([0, 2], backend=name) for name in ("shoal", "gloo")])
    assert dist.get_backend() == "shoal"
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for pair in pairs if dist.get_rank() in (0, 2) else pairs[:1]:
            for case in [(3, torch.int64), (50_000, torch.float32)]:
                assert_close(*(list(run_everything(group, *case)) for group in pair))


@on_ranks("1+1", "2+1")
def test_large_collectives_between_nodes_match_gloos():
    pair, before = backends(), loans()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for width in (3, 300_000):
            assert_close(*(list(run_everything(each, width, torch.float32)) for each in pair))
    assert loans() > before
    for count in (6, 600_000):
        whole = torch.ones(count)
        part = torch.empty(count // dist.get_world_size())
        calls = [(dist.all_to_all_single, whole.clone()), (dist.reduce_scatter_tensor, part)]
        call, output = calls[dist.get_rank() > 0]
        with pytest.raises(hvd.MismatchError, match="alltoall"):
            call(output, whole)


@on_ranks("1+1")
def test_large_outputs_may_overlap_their_inputs_but_must_fit():
    backends()
    rank, before = dist.get_rank(), loans()
    # The output is this rank's own part of the input, and then a peer's.
    for place in (rank, 1 - rank):
        whole = torch.arange(600_000.0).view(2, -1) + rank
        expected = 2 * (whole[rank] - rank) + 1
        dist.reduce_scatter_tensor(whole[place : place + 1], whole)
        assert torch.equal(whole[place], expected)
    assert loans() == before + 1
    # Only the rank whose output is too short can tell.
    with pytest.raises(hvd.MismatchError) if rank else contextlib.nullcontext():
        dist.all_to_all_single(torch.empty(600_000 - 2 * rank), torch.ones(600_000))


@on_ranks(3, "2+1")
def test_what_gloo_lacks():
    backends()
    rank = dist.get_rank()
    outputs = [torch.zeros(rank + each) for each in range(3)]
    dist.all_to_all(outputs, [torch.full((rank + each,), 10.0 * rank + each) for each in range(3)])
    assert_close(outputs, [torch.full((rank + each,), 10.0 * each + rank) for each in range(3)])
    dist.all_gather(
        outputs := [torch.zeros(each) for each in range(3)], torch.full((rank,), 1.0 * rank)
    )
    assert torch.cat(outputs).tolist() == [1, 2, 2]
    dist.reduce_scatter(share := torch.zeros(()), list(torch.arange(3.0) + rank), ReduceOp.AVG)
    dist.all_reduce(mean := torch.tensor(2.0 * rank), ReduceOp.AVG)
    assert (share, mean) == (rank + 1, 2)
    dist.all_reduce(strided := torch.ones(3, 4).T[::2], dist._make_nccl_premul_sum(0.5))
    assert strided.unique().tolist() == [1.5]
    with dist._coalescing_manager():
        dist.all_reduce(first := torch.ones(2))
        dist.all_reduce(second := torch.ones(1))
    assert first.sum() + second == 9


@on_ranks(3, "2+1")
def test_send_and_receive_by_tag_and_from_anyone():
    backends()
    rank = dist.get_rank()
    ahead, behind = (rank + 1) % 3, (rank - 1) % 3
    sent = [dist.isend(torch.full((300_000,), rank + 10 * tag), ahead, tag=tag) for tag in (0, 1)]
    for tag in (1, 0):
        assert dist.recv(got := torch.zeros(2, 150_000).long(), behind, tag=tag) == behind
        assert got.unique().tolist() == [behind + 10 * tag]
    got = torch.zeros(1)
    batch = [dist.P2POp(dist.irecv, got, behind), dist.P2POp(dist.isend, got + rank, ahead)]
    assert all(work.wait() for work in sent + dist.batch_isend_irecv(batch))
    assert got == behind
    if rank:
        dist.send(torch.tensor([1.0 * rank]), 0)
    else:
        assert {dist.recv(got): got.item() for _ in range(2)} == {1: 1, 2: 2}


@on_ranks(2, "1+1")
def test_work_is_asynchronous():
    backends()
    tensor, dropped, parts = torch.ones(300_000), torch.ones(2), [torch.zeros(1), torch.zeros(1)]
    if dist.get_rank() == 1:
        hvd.barrier()
    work = dist.all_reduce(tensor, async_op=True)
    future = (
        dist.all_gather(parts, torch.ones(1), async_op=True)
        .get_future()
        .then(lambda f: sum(f.value()))
    )
    dist.all_reduce(dropped, async_op=True)
    if dist.get_rank() == 0:
        assert not work.is_completed()
        assert not future.done()
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=20))
        hvd.barrier()
    gc.collect()
    wait_until(lambda: future.done() and tensor[-1] == 2 and dropped[0] == 2, "the results")
    assert (work.wait(), future.value()) == (True, 2)


@on_ranks(2)
def test_mistakes_are_named_and_leave_the_group_usable():
    backends()
    odd = torch.ones(1 + dist.get_rank())
    with pytest.raises(hvd.MismatchError, match="shape is"):
        dist.all_reduce(odd)
    with pytest.raises(RuntimeError, match="shape is"):
        dist.all_reduce(odd, async_op=True).get_future().wait()
    failed = dist.all_reduce(odd, async_op=True)
    wait_until(failed.is_completed, "the mismatch")
    assert not failed.is_success()
    assert isinstance(failed.exception(), hvd.MismatchError)
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        dist.all_reduce(odd, async_op=True)
        wait_until(lambda: "shape is" in errors.getvalue(), "word of the dropped call")
    with pytest.raises(ValueError, match="2 shares of 1 elements"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(1))
    with pytest.raises(ValueError, match="cannot be split"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3))
    dist.all_reduce(odd := odd[:1])
    assert odd == 2
