"""One-sided operations, within a node and through the daemons."""

import os
import random
import signal
import time

import numpy as np
import psutil
import pytest
import torch

import shoal.numpy as sh
import shoal.torch as bf
from support.graphs import everyones, mixed, mixing_matrix, random_graph
from support.jobs import wait_until
from support.ranks import on_ranks

CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# A tensor moves into shared memory. The others cannot, and peers read a copy.
KINDS = {
    "tensor": lambda values: values.clone(),
    "array": lambda values: values.numpy().copy(),
    "borrowed": lambda values: torch.from_numpy(values.numpy().copy()),
    "strided": lambda values: torch.stack([values, values], -1)[..., 0],
}


def begin(graph=None, is_weighted=False):
    bf.turn_off_win_ops_with_associated_p()
    assert bf.win_free()
    assert bf.set_topology(graph, is_weighted)


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, rtol=0, atol=1e-13)


@on_ranks(1, 2, 4, "1+3+1")
def test_put_get_and_accumulate_mix_as_the_matrix_does():
    rank = bf.rank()
    for seed, (kind, make) in enumerate(KINDS.items()):
        graph, is_weighted = random_graph(seed), seed % 2
        begin(graph, is_weighted)
        matrix, sources = mixing_matrix(graph, is_weighted), bf.in_neighbor_ranks()
        for shape in [(), (0,), (3, 2), (40_001,)]:
            values, name = everyones(shape), f"{kind} {shape}"
            x = make(values[rank])
            assert bf.win_create(x, name)
            assert not bf.win_create(x, name)
            assert_close(bf.win_update(name, clone=True), values[rank] * matrix[:, rank].sum())
            bf.barrier()
            assert bf.win_put(x, name)
            bf.barrier()
            assert bf.get_win_version(name) == dict.fromkeys(sources, 1)
            assert bf.win_update(name) is x
            assert bf.get_win_version(name) == dict.fromkeys(sources, 0)
            assert_close(x, mixed(matrix, values))

            x[...] = make(2 * values[rank])
            bf.barrier()
            assert bf.win_wait(bf.win_get_nonblocking(name, dict.fromkeys(sources, 0.5), True))
            bf.barrier()
            assert bf.get_win_version(name) == dict.fromkeys(sources, 1)
            other = make(values[rank])
            weights = {peer: peer + 1.0 for peer in bf.out_neighbor_ranks()}
            assert bf.win_wait(bf.win_accumulate_nonblocking(other, name, 0.25, weights))
            assert_close(other, values[rank] / 4)
            bf.barrier()
            expected = 2 * values[rank] + (rank + 2) * values[sources].sum(0)
            assert_close(bf.win_update_then_collect(name), expected)
            assert_close(bf.win_update_then_collect(name), expected)
    assert len(bf.get_current_created_window_names()) == 4
    begin()


@on_ranks(3, "2+1")
def test_integers_and_half_precision():
    begin(bf.FullyConnectedGraph(3))
    for dtype, base in [(torch.int32, 100), (torch.int64, 2**60 + 1), (torch.bfloat16, 8)]:
        x = torch.full((70_000,), base + 3 * bf.rank(), dtype=dtype)
        bf.win_create(x, "x", zero_init=True)
        bf.neighbor_win_put(x, "x")
        bf.barrier()
        assert (bf.win_update("x") == base + 3).all()
        bf.win_free("x")
    begin()


@pytest.mark.skipif(not CAN_MOVE, reason="this torch cannot move a live tensor")
@on_ranks(2, "1+1")
def test_transfers_complete_while_their_target_is_stopped():
    begin()
    layer = torch.nn.Linear(300, 300)
    view = layer.weight.data[1:]
    bf.win_create(layer.weight, "weight")
    bf.win_create(view, "view")
    pids = bf.allgather_object(os.getpid())
    if bf.rank() == 1:
        view.fill_(7)  # No call to Shoal follows, so the peer must see the tensor itself.
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        target = psutil.Process(pids[1])
        wait_until(lambda: target.status() == psutil.STATUS_STOPPED, "the stop")
        with bf.win_mutex("view"):
            bf.win_get("view")
        bf.win_get("weight", require_mutex=True)
        assert (bf.win_update("weight", 0.0, {1: 1.0})[1:] == 7).all()
        bf.win_put(torch.ones(299, 300), "view", require_mutex=True)
        for _ in range(200):  # Far more than may be unread.
            bf.win_accumulate_nonblocking(torch.ones(299, 300), "view")
        bf.win_accumulate(torch.ones(299, 300), "view")
        target.resume()
    bf.barrier()
    if bf.rank() == 1:
        bf.win_update_then_collect("view")
        assert (layer.weight[1:] == 7 + 202).all()
    begin()
    layer(torch.ones(300)).sum().backward()
    assert (layer.weight.grad == 1).all()


@on_ranks(3, "1+2", "2+1")
def test_mutexes_hold_back_only_their_own_pair():
    begin(bf.FullyConnectedGraph(3))
    rank, x = bf.rank(), torch.ones(3)
    bf.win_create(x, "x", zero_init=True)
    if rank == 0:
        with bf.win_mutex("x", for_self=True, ranks=[1]):
            with pytest.raises(RuntimeError, match="holds a mutex"):
                bf.win_update("x", require_mutex=True)
            bf.barrier()
            bf.barrier()
            assert bf.get_win_version("x") == {1: 0, 2: 1}
            bf.barrier()
    else:
        bf.barrier()
        handle = bf.win_put_nonblocking(x, "x", dst_weights={0: 1.0}, require_mutex=True)
        if rank == 2:
            bf.win_wait(handle)
        bf.barrier()
        assert rank == 2 or not bf.win_poll(handle)
        bf.barrier()
        assert bf.win_wait(handle) == (rank == 1)
    bf.barrier()
    assert rank or bf.get_win_version("x") == {1: 1, 2: 1}
    begin()


@on_ranks(2, "1+1")
def test_a_guarded_get_never_sees_half_an_update_on_a_directed_graph():
    graph = bf.RingGraph(2)
    graph.remove_edge(1, 0)
    begin(graph)
    x = torch.ones(500_000)
    bf.win_create(x, "x")
    done = bf.allreduce_async(torch.zeros(1)) if bf.rank() == 0 else None
    while done and not bf.poll(done):
        bf.win_update("x", -1.0, {}, require_mutex=True)
        time.sleep(0.001)
    for _ in range(0 if done else 40):
        bf.win_get("x", require_mutex=True)
        seen = bf.win_update("x", 0.0, {0: 1.0})
        assert seen.min() == seen.max()
    bf.wait(done or bf.allreduce_async(torch.zeros(1)))
    begin()


@on_ranks(4, "1+3+1")
def test_push_sum_conserves_mass_under_random_delays():
    begin(bf.ExponentialGraph(bf.size()))
    values, chooser = everyones((20_000,)), random.Random(bf.rank())
    x = values[bf.rank()].numpy().copy()
    sh.win_create(x, "x", zero_init=True)
    sh.turn_on_win_ops_with_associated_p()
    for _ in range(chooser.randrange(20, 60)):
        kept, peer = chooser.uniform(0.3, 0.9), chooser.choice(sh.out_neighbor_ranks())
        sh.win_accumulate(x, "x", kept, {peer: 1 - kept}, require_mutex=True)
        time.sleep(chooser.choice([0, 0, 0.002]))
        if chooser.random() < 0.7:
            sh.win_update_then_collect("x")
    sh.barrier()
    sh.win_update_then_collect("x")
    np.testing.assert_allclose(sh.allreduce(x, op=sh.Sum), values.sum(0), atol=1e-12)
    assert sh.allreduce(np.array(sh.win_associated_p("x"))) == pytest.approx(1, abs=1e-14)
    begin()


@on_ranks(2)
def test_mistakes_are_named():
    begin()
    x, rank = torch.ones(2), bf.rank()
    with pytest.raises(bf.MismatchError, match=r"shape is \(2,\) on rank 0 but \(3,\) on rank 1"):
        bf.win_create(torch.ones(2 + rank), "x")
    with pytest.raises(ValueError, match="not uint8"):
        bf.win_create(x.byte(), "x")
    bf.win_create(x, "x")
    assert not bf.set_topology(random_graph(0))
    assert bf.set_topology(None, is_weighted=True)
    for call, error, problem in [
        (lambda: bf.win_put(torch.ones(3), "x"), ValueError, r"shape \(2,\), not float32 of shape"),
        (lambda: bf.win_put(x.double(), "x"), ValueError, "not float64"),
        (lambda: bf.win_put(x, "x", dst_weights={rank: 1.0}), ValueError, "not an out-neighbour"),
        (lambda: bf.win_get("x", {5: 1.0}), ValueError, "not an in-neighbour"),
        (lambda: bf.win_update("x", 0.5), ValueError, "together"),
        (lambda: bf.win_update("x", 1, {}), ValueError, "float"),
        (lambda: bf.win_put_nonblocking(x, "y"), ValueError, "no window named 'y'"),
        (lambda: bf.win_lock("y").__enter__(), ValueError, "no window named"),
        (lambda: bf.win_update("y"), KeyError, "no window named"),
        (lambda: bf.win_free("y"), KeyError, "no window named"),
        (lambda: bf.win_poll(-1), ValueError, "unknown"),
    ]:
        with pytest.raises(error, match=problem):
            call()
    begin()


@on_ranks(2)
def test_freed_windows_give_their_memory_back():
    begin()
    process = psutil.Process()
    (arena,) = [
        path
        for path in (
            f"/proc/{process.ppid()}/fd/{n}" for n in os.listdir(f"/proc/{process.ppid()}/fd")
        )
        if os.path.exists(path) and "shoal-windows" in os.readlink(path)
    ]
    before, descriptors = os.stat(arena).st_blocks, process.num_fds()
    bf.barrier()
    for _ in range(20):
        bf.win_create(torch.ones(10**6), "x")
        bf.win_free()
    bf.barrier()
    assert (os.stat(arena).st_blocks - before) * 512 < 10**6
    assert process.num_fds() <= descriptors + 1
    begin()
