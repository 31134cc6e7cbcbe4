"""Grouped, dealt and sparse collectives, process sets, Adasum, and their gradients."""

import contextlib
import importlib
import os

import pytest
import torch
from torch.testing import assert_close

import shoal.torch as hvd
from support.ranks import on_ranks

LAYOUTS = (3, "2+1", "2+2")


def own(rank, *shape, dtype=torch.float64):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(rank)) * 50).to(dtype)


@contextlib.contextmanager
def registered(ranks):
    subset = hvd.add_process_set(ranks)
    try:
        yield subset
    finally:
        assert hvd.remove_process_set(subset)


def check_collectives(among):
    rank, ranks, index = hvd.rank(), among.ranks, among.rank()
    for rows, dtype in [
        (0, torch.float32),
        (5, torch.int32),
        (7, torch.bfloat16),
        (40_001, torch.float64),
    ]:
        parts = [own(each, rows, 3, dtype=dtype) for each in ranks]
        mine, total = parts[index], torch.stack(parts).double().sum(0).to(dtype)
        assert_close(hvd.allreduce(mine, op=hvd.Sum, process_set=among), total)
        assert_close(
            hvd.allreduce(mine.T, op=hvd.Max, process_set=among), torch.stack(parts).amax(0).T
        )
        assert_close(hvd.broadcast(mine, ranks[-1], process_set=among), parts[-1])
        gathered = hvd.allgather(mine[rank:], process_set=among)
        assert_close(
            gathered, torch.cat([part[each:] for each, part in zip(ranks, parts, strict=True)])
        )
        share = hvd.reducescatter(mine, op=hvd.Sum, process_set=among)
        assert_close(share, total.tensor_split(len(ranks))[index])
        splits = [len(each) for each in mine.tensor_split(len(ranks))]
        dealt, counts = hvd.alltoall(mine, splits, process_set=among)
        assert_close(dealt, torch.cat([each.split(splits)[index] for each in parts]))
        assert counts.tolist() == [splits[index]] * len(ranks)
        handle = hvd.alltoall_async(mine, splits, process_set=among)
        assert_close(hvd.synchronize(handle), (dealt, counts))
    assert hvd.allgather_object(rank, process_set=among) == ranks
    assert hvd.broadcast_object(rank, ranks[-1], process_set=among) == ranks[-1]
    hvd.barrier(among)


@on_ranks(1, *LAYOUTS, "2 gloo-workers")
def test_each_collective_gives_the_known_answer():
    check_collectives(hvd.global_process_set)


@on_ranks(*LAYOUTS)
def test_process_sets_work_side_by_side_and_refuse_outsiders():
    last = hvd.size() - 1
    with registered([0, last]) as ends, registered(hvd.ProcessSet(range(1, last + 1))) as rest:
        for subset in (ends, rest):
            if subset.included():
                check_collectives(subset)
            else:
                with pytest.raises(ValueError, match="is not in ProcessSet"):
                    hvd.allreduce(torch.ones(1), process_set=subset)
        with pytest.raises(ValueError, match="exists already"):
            hvd.add_process_set([last, 0])
        if ends.included():
            with pytest.raises(ValueError, match="root_rank is 1"):
                hvd.broadcast(torch.ones(1), 1, process_set=ends)
            with pytest.raises(hvd.MismatchError, match="shape is"):
                hvd.allreduce(torch.ones(1 + hvd.rank()), process_set=ends)
    assert (ends.process_set_id, ends.size(), hvd.remove_process_set(ends)) == (None, None, False)
    with pytest.raises(ValueError, match="is not registered"):
        hvd.barrier(ends)
    for ranks in ([], [0, 0], [-1], [last + 1], "01"):
        with pytest.raises(ValueError, match=r"each once|does not fit"):
            hvd.add_process_set(ranks)


@on_ranks(*LAYOUTS)
def test_groups_have_one_handle():
    rank, size = hvd.rank(), hvd.size()
    tensors = [torch.full((size, 2), float(rank)), torch.full((size * 30_000,), rank)]
    totals = [torch.full_like(each, sum(range(size))) for each in tensors]
    handle = hvd.grouped_allreduce_async(tensors, name="group", op=hvd.Sum)
    assert_close(hvd.synchronize(handle), tuple(totals))
    assert hvd.synchronize(handle) is None
    assert_close(
        hvd.grouped_allreduce(tensors, op=hvd.Sum, compression=hvd.Compression.bf16), totals
    )
    assert_close(
        hvd.grouped_reducescatter(tensors, op=hvd.Sum), [each.chunk(size)[0] for each in totals]
    )
    assert [len(each) for each in hvd.grouped_allgather(tensors)] == [
        size * len(each) for each in tensors
    ]
    hvd.grouped_allreduce_(tensors, op=hvd.Sum)
    assert_close(tensors, totals)


@on_ranks(3, "2+1")
def test_bad_splits_and_ops_are_refused_before_anything_is_sent():
    rows = torch.ones(4, 2)
    for splits in (None, [1, 1], [2, 2, 2], [1, -1, 1], torch.ones(3), torch.ones(3, 1).int()):
        with pytest.raises(ValueError, match="splits"):
            hvd.alltoall(rows, splits)
    with pytest.raises(ValueError, match="at least one dimension"):
        hvd.reducescatter(torch.tensor(1.0))
    with pytest.raises(ValueError, match="op=Average or op=Sum"):
        hvd.reducescatter(rows, op=hvd.Max)
    with pytest.raises(hvd.MismatchError, match="shape is"):
        hvd.alltoall(torch.ones(3, 1 + hvd.rank()))
    assert hvd.alltoall(torch.arange(3)).tolist() == [hvd.rank()] * 3


@on_ranks(*LAYOUTS)
def test_sparse_allreduce():
    parts = [own(rank, 6, 2) * (torch.arange(6) < 2 * rank)[:, None] for rank in range(hvd.size())]
    finish = hvd.sparse_allreduce_async(parts[hvd.rank()].to_sparse(1), "sparse", hvd.Average)
    assert_close(finish().to_dense(), torch.stack(parts).mean(0))


@on_ranks(*LAYOUTS)
def test_adasum_adds_orthogonal_tensors_and_averages_parallel_ones():
    rank, size = hvd.rank(), hvd.size()
    assert_close(hvd.allreduce(torch.eye(size)[rank], op=hvd.Adasum), torch.ones(size))
    assert_close(hvd.allreduce(own(0, 9), op=hvd.Adasum), own(0, 9))
    assert_close(hvd.allreduce(own(0, 9) * (rank == 1), op=hvd.Adasum), own(0, 9))

    def merge(a, b=None):
        return a if b is None else (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

    parts = [own(each, 50_000) for each in range(size)]
    assert_close(
        hvd.allreduce(parts[rank], op=hvd.Adasum), merge(merge(*parts[:2]), merge(*parts[2:]))
    )


@on_ranks(3, "2+1")
def test_gradients_follow_horovods_rules():
    rank = hvd.rank()

    def gradient(collective, rows=3):
        tensor = torch.ones(rows, requires_grad=True)
        (collective(tensor) * (rank + 1)).sum().backward()
        return tensor.grad.tolist()

    assert gradient(lambda x: hvd.grouped_allreduce([x, 2 * x], op=hvd.Sum)[1]) == [12] * 3
    assert gradient(lambda x: hvd.grouped_allgather([x])[0], rank) == [2] * rank
    assert gradient(hvd.alltoall) == [1, 2, 3]
    assert gradient(lambda x: hvd.alltoall(x, [0, 2, 1])[0], 4) == [2, 2, 3, 0]
    assert gradient(hvd.reducescatter) == [1, 2, 3]
    assert gradient(lambda x: hvd.grouped_reducescatter([x], op=hvd.Sum)[0]) == [3, 6, 9]


@on_ranks("2+1")
def test_bluefogs_argument_order_works_too():
    rank = torch.tensor(float(hvd.rank()))
    assert hvd.allreduce(rank, is_hierarchical_local=True) == (0.5 if rank < 2 else 2)
    with pytest.deprecated_call():
        assert hvd.allreduce(rank, False, True, "local") == (1 if rank < 2 else 2)
    with pytest.deprecated_call():
        assert hvd.allreduce_(rank.clone(), False, False, "everyone") == 3
    hvd.init(hvd.RingGraph, True)
    assert hvd.is_topo_weighted()
    subset = hvd.ProcessSet([1, 2])
    hvd.init(range(3), [subset])
    assert hvd.remove_process_set(subset)


@on_ranks(3, "3 mpi")
def test_capabilities_describe_this_job():
    has_mpi = os.environ["SHOAL_ENGINE"] == "mpi"
    assert (hvd.mpi_enabled(), hvd.gloo_enabled()) == (has_mpi, not has_mpi)
    assert hvd.mpi_built()
    assert bool(hvd.nccl_built()) == torch.cuda.is_available()


@on_ranks("3 mpi")
def test_a_communicator_makes_a_process_set():
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(hvd.rank() % 2)
    with registered(hvd.ProcessSet(half)) as subset:
        assert subset.ranks == [[0, 2], [1]][hvd.rank() % 2]
        total = hvd.allreduce(torch.tensor(hvd.rank()), op=hvd.Sum, process_set=subset)
        assert total == half.allreduce(hvd.rank())
    half.Free()


@pytest.mark.parametrize(
    "path",
    [
        "common.elastic.ObjectState",
        "common.exceptions.HostsUpdatedInterrupt",
        "common.process_sets.ProcessSet",
        "runner.run",
        "torch.compression.Compression",
        "torch.elastic.sampler.ElasticSampler",
        "torch.functions.broadcast_object",
        "torch.mpi_ops.join",
        "torch.optimizer.DistributedOptimizer",
        "torch.sync_batch_norm.SyncBatchNorm",
    ],
)
def test_horovods_submodules_have_the_same_objects(path):
    module, _, name = f"shoal.{path}".rpartition(".")
    shoal = importlib.import_module("shoal")
    home = next(each for each in (shoal, hvd, hvd.elastic) if hasattr(each, name))
    assert getattr(importlib.import_module(module), name) is getattr(home, name)


@on_ranks(2)
def test_an_unsupported_op_is_a_value_error_and_a_runtime_error():
    ones = torch.ones(2)
    for attempt in [
        lambda: hvd.reducescatter(ones, op=hvd.Adasum),
        lambda: hvd.grouped_reducescatter([ones], op=hvd.Min),
        lambda: hvd.sparse_allreduce_async(ones.to_sparse(), "sparse", hvd.Max),
        lambda: hvd.allreduce(ones.cfloat(), op=hvd.Min),
        lambda: hvd.allreduce(ones.int(), op=hvd.Adasum),
        lambda: hvd.allreduce(ones, op=17),
    ]:
        with pytest.raises(RuntimeError) as caught:
            attempt()
        assert isinstance(caught.value, ValueError)
    assert hvd.allreduce(ones).tolist() == [1, 1]
