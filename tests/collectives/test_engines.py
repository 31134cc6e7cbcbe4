"""One suite for every engine, and the path by which workers run their own."""

import itertools
import os
import threading

import pytest
import torch

import shoal.torch as hvd
from shoal._collectives import session
from shoal.runtime.engines import engine as engines
from shoal.runtime.engines.gloo import GlooEngine
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.engines.nccl import NcclEngine
from shoal.runtime.engines.store import DaemonStore
from support.jobs import wait_until
from support.ranks import on_ranks
from support.tensors import COMBINE, assert_same_bits, reference_allreduce

needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs 3 CUDA GPUs")
DTYPES = sorted(engines.COMMON_DTYPES, key=str)


def open_engine(name, use="test"):
    """Returns the engine and its device."""
    rank, size = hvd.rank(), hvd.size()
    if name == "mpi":
        from shoal.runtime.engines import mpi, mpi_world

        return mpi.MpiEngine(mpi_world.duplicate()), "cpu"
    store = DaemonStore(os.environ["SHOAL_DAEMON"], session.generation(), f"{name} {use}/")
    if name == "gloo":
        return GlooEngine(store, rank, size, "127.0.0.1", GlooSockets()), "cpu"
    torch.cuda.set_device(rank)
    return NcclEngine(store, rank, size), f"cuda:{rank}"


def whole_numbers(rank, shape, dtype):
    """Small enough for every order of summing or multiplying to give the same result."""
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def check_engine(name):
    engine, device = open_engine(name)
    for dtype, count in itertools.product(DTYPES, [1, 2, 1001, 100_003]):
        inputs = [whole_numbers(rank, (count,), dtype) for rank in range(engine.size)]
        for op in (hvd.Sum, hvd.Min, hvd.Max, hvd.Product):
            tensor = inputs[engine.rank].to(device, copy=True)
            engine.allreduce(tensor, op)
            assert_same_bits(tensor.cpu(), reference_allreduce(inputs, op), (dtype, op))
        tensor = inputs[engine.rank].to(device, copy=True)
        engine.broadcast(tensor, 1)
        assert_same_bits(tensor.cpu(), inputs[1])
        shares = torch.zeros(engine.size, count, dtype=dtype, device=device)
        shares[engine.rank] = inputs[engine.rank]
        engine.allgather(shares.view(-1))
        assert_same_bits(shares.cpu(), torch.stack(inputs))
    hvd.barrier()
    engine.close()


@on_ranks("2+1")
def test_abort_ends_a_wait_in_gloo_and_spares_other_groups():
    store = DaemonStore(os.environ["SHOAL_DAEMON"], session.generation(), "abort test/")
    engine = GlooEngine(store, hvd.rank(), hvd.size(), "127.0.0.1", GlooSockets())
    other, _ = open_engine("gloo", "bystander")
    hvd.barrier()
    if hvd.rank() == 1:  # The others never come.
        threading.Timer(0.2, engine.abort).start()
        with pytest.raises(RuntimeError):
            engine.allreduce(torch.ones(10), hvd.Sum)
    other.allreduce(total := torch.ones(10), hvd.Sum)
    assert total.unique().tolist() == [3]
    hvd.barrier()
    engine.close()
    other.close()


@pytest.mark.parametrize("name", ["gloo", pytest.param("nccl", marks=needs_gpus)])
@on_ranks("2+1")
def test_engine(name):
    check_engine(name)


@on_ranks("3 mpi")
def test_mpi_engine():
    check_engine("mpi")


def check_workers_engine(device):
    order = torch.randperm(60, generator=torch.Generator().manual_seed(hvd.rank())).tolist()
    requests = []
    for index in order:
        dtype, op = DTYPES[index % len(DTYPES)], list(COMBINE)[index % 5]
        shape = [(), (0, 2), (3, 5), (50_000,)][index // 15]
        inputs = [whole_numbers(3 * index + rank, shape, dtype) for rank in range(3)]
        ours, name = inputs[hvd.rank()].to(device), str(index)
        uneven = [torch.atleast_1d(each)[rank:] for rank, each in enumerate(inputs)]
        requests += [
            (hvd.allreduce_async(ours, None, name, op, 2), reference_allreduce(inputs, op, 2)),
            (hvd.broadcast_async_(ours.clone(), index % 3, name), inputs[index % 3]),
            (hvd.allgather_async(uneven[hvd.rank()].to(device), name), torch.cat(uneven)),
        ]
    for handle, expected in requests:
        wait_until(lambda handle=handle: hvd.poll(handle), "the engine")
        result = hvd.synchronize(handle)
        assert result.device == torch.device(device)
        torch.testing.assert_close(result.cpu(), expected)
    large = torch.full((2,), 60000, dtype=torch.float16, device=device)
    assert hvd.allreduce(large).tolist() == pytest.approx([60000] * 2, abs=32)
    with pytest.raises(hvd.MismatchError, match=r"shape is \(1,\) on rank 0 but \(2,\)"):
        hvd.allreduce(torch.ones(1 + hvd.rank(), device=device))
    with pytest.raises(hvd.MismatchError, match=r"float32 \(\w+ engine\) on rank 0 but int16"):
        hvd.allgather(torch.ones(1, dtype=torch.int16 if hvd.rank() else None, device=device))
    assert hvd.allreduce(torch.ones(1, device=device), op=hvd.Sum).item() == 3


@on_ranks("2+1 gloo-workers", "3 mpi")
def test_engines_in_the_workers():
    check_workers_engine("cpu")


@needs_gpus
@on_ranks(3, "2+1")
def test_cuda_tensors():
    check_workers_engine(f"cuda:{hvd.rank()}")
