"""Neighbour operations, each against its dense mixing matrix."""

import os
import random
import threading

import networkx as nx
import numpy as np
import pytest
import torch

import shoal.numpy as sh
import shoal.torch as bf
from shoal.common.util import env
from support.graphs import everyones, mixed, mixing_matrix, random_graph
from support.ranks import on_ranks
from support.tensors import FLOATS, assert_same_bits, random_tensor

LAYOUTS = (1, 2, 4, "1+3+1")
SHAPES = [(), (0, 3), (5, 3), (70_001,)]


@on_ranks(*LAYOUTS)
def test_static_topologies_mix_as_their_matrices_do():
    size = bf.size()
    graphs = [bf.ExponentialGraph, bf.StarGraph, bf.MeshGrid2DGraph, lambda n: bf.RingGraph(n, 1)]
    for graph in [*(build(size) for build in graphs), random_graph(0), random_graph(1)]:
        for is_weighted in (False, True):
            assert bf.set_topology(graph, is_weighted)
            assert bf.in_neighbor_ranks() == sorted(set(graph.pred[bf.rank()]) - {bf.rank()})
            assert bf.out_neighbor_ranks() == sorted(set(graph.succ[bf.rank()]) - {bf.rank()})
            for shape in SHAPES:
                inputs = everyones(shape)
                ours = inputs[bf.rank()].clone()
                expected = mixed(mixing_matrix(graph, is_weighted), inputs)
                torch.testing.assert_close(
                    bf.neighbor_allreduce(ours), expected, rtol=0, atol=1e-14
                )
                assert torch.equal(ours, inputs[bf.rank()])
                np.testing.assert_allclose(
                    sh.neighbor_allreduce(ours.numpy()), expected, atol=1e-14
                )
    bf.init()
    assert bf.IsTopologyEquivalent(bf.load_topology(), bf.ExponentialGraph(size))
    assert not bf.is_topo_weighted()


@on_ranks(3, "2+1")
def test_uniform_weights_add_first_and_round_once():
    bf.set_topology(bf.FullyConnectedGraph(3))
    others = [rank for rank in range(3) if rank != bf.rank()]
    for dtype in FLOATS:
        inputs = [random_tensor(rank, (1000,), dtype) for rank in range(3)]
        wide = [each.to(torch.promote_types(dtype, torch.float32)) for each in inputs]
        total = wide[bf.rank()] + wide[others[0]] + wide[others[1]]
        expected = (total / torch.full_like(total, 3)).to(dtype)
        ours = inputs[bf.rank()]
        assert_same_bits(bf.neighbor_allreduce(ours), expected)
        assert_same_bits(bf.neighbor_allreduce(ours, 1 / 3, dict.fromkeys(others, 1 / 3)), expected)
    poisoned = torch.tensor([float("inf") if bf.rank() == 2 else 1.0])
    partial = bf.neighbor_allreduce(poisoned, 0.5, {} if bf.rank() else {1: 2.0})
    assert partial.item() == [2.5, 0.5, float("inf")][bf.rank()]


@on_ranks(*LAYOUTS)
def test_dynamic_weights_in_any_order_and_layout():
    size, rank, chooser = bf.size(), bf.rank(), random.Random(bf.rank())
    for seed in range(6):
        generator = np.random.default_rng(seed)
        started = []
        for number in range(5):
            edges = generator.random((size, size)) < 0.5
            np.fill_diagonal(edges, False)
            sent, taken = generator.normal(size=(2, size, size))
            matrix = edges * sent * taken + np.diag(taken.diagonal())
            inputs = everyones((int(generator.choice([1, 300, 9000])), 7), seed + number)
            arguments = {
                "self_weight": taken[rank, rank],
                "src_weights": {a: taken[a, rank] for a in np.flatnonzero(edges[:, rank])},
                "dst_weights": {b: sent[rank, b] for b in np.flatnonzero(edges[rank])},
                "enable_topo_check": bool(generator.integers(2)),
                "name": f"tensor {number}" if seed % 2 else None,
            }
            ours = inputs[rank].T.contiguous().T if chooser.random() < 0.3 else inputs[rank]
            started.append((ours, arguments, mixed(matrix, inputs)))
        if seed % 2:
            chooser.shuffle(started)
        handles = [(bf.neighbor_allreduce_nonblocking(x, **how), y) for x, how, y in started]
        chooser.shuffle(handles)
        for handle, expected in handles:
            torch.testing.assert_close(bf.wait(handle), expected, rtol=0, atol=1e-12)


@on_ranks(4, "2+2")
def test_the_one_peer_exponential_schedule_reaches_the_exact_mean():
    schedule = bf.GetDynamicSendRecvRanks(bf.ExponentialTwoGraph(4), bf.rank())
    value = torch.tensor([float(8 ** bf.rank())])
    for _ in range(2):
        sends, receives = next(schedule)
        weights = dict.fromkeys(receives, 0.5)
        value = bf.neighbor_allreduce(value, 0.5, neighbor_weights=weights, send_neighbors=sends)
    assert value.item() == (1 + 8 + 64 + 512) / 4


@on_ranks(*LAYOUTS)
def test_neighbor_allgather():
    bf.set_topology(random_graph(2))
    rank, size = bf.rank(), bf.size()
    for dtype in (torch.uint8, torch.int64, torch.float16, torch.float8_e5m2):
        for rows in (1, 30_000):
            inputs = [random_tensor(r, (r * rows, 3), torch.int8).to(dtype) for r in range(size)]
            expected = torch.cat([inputs[0], *(inputs[r] for r in bf.in_neighbor_ranks())])
            assert_same_bits(bf.neighbor_allgather(inputs[rank]), expected)
    peers = np.array([r for r in range(size) if r != rank][::-1], int)
    handle = sh.neighbor_allgather_nonblocking(np.array([rank]), src_ranks=peers, dst_ranks=peers)
    assert sh.wait(handle).tolist() == peers.tolist()


@on_ranks(1, 3, "2+2", "1+3+1")
def test_hierarchical_mixes_the_machines_means():
    machines = bf.allgather_object(bf.machine_rank())
    count, own = bf.machine_size(), bf.machine_rank()
    assert bf.is_homogeneous() == (len(set(map(machines.count, machines))) == 1)
    graph = random_graph(3, count)
    bf.set_machine_topology(graph, is_weighted=True)
    assert bf.in_neighbor_machine_ranks() == sorted(set(graph.pred[own]) - {own})
    assert bf.out_neighbor_machine_ranks() == sorted(set(graph.succ[own]) - {own})
    assert bf.IsTopologyEquivalent(bf.load_machine_topology(), graph)
    assert bf.is_machine_topo_weighted()
    for shape in SHAPES:
        inputs = everyones(shape)
        means = torch.stack([inputs[np.equal(machines, m)].mean(0) for m in range(count)])
        result = bf.hierarchical_neighbor_allreduce(inputs[bf.rank()])
        torch.testing.assert_close(result, mixed(mixing_matrix(graph, True), means, own))
        # Every machine sends to the first, which sends to none.
        sources = dict.fromkeys(range(1, count) if own == 0 else [], 2.0)
        handle = bf.hierarchical_neighbor_allreduce_nonblocking(
            inputs[bf.rank()], 0.5, sources, {0: 3.0} if own else {}, True
        )
        expected = 0.5 * means[own] + 6 * means[list(sources)].sum(0)
        torch.testing.assert_close(bf.wait(handle), expected)


@on_ranks(3, "2+1")
def test_pair_gossip_involves_only_the_pair():
    if bf.rank() != 1:
        partner, inputs = 2 - bf.rank(), everyones((50_000,))
        ours = inputs[bf.rank()]
        assert torch.equal(bf.pair_gossip(ours, partner), (inputs[0] + inputs[2]) / 2)
        handle = bf.pair_gossip_nonblocking(ours, partner, 2, -1, name="pair")
        torch.testing.assert_close(bf.wait(handle), 2 * ours - inputs[partner])


@on_ranks(3, "2+1")
def test_skipping_negotiation_leaves_other_ranks_out_of_a_dynamic_round():
    bf.set_skip_negotiate_stage(True)
    assert bf.get_skip_negotiate_stage()
    if bf.rank() != 1:
        partner, ours = 2 - bf.rank(), torch.tensor(float(bf.rank()))
        assert bf.neighbor_allreduce(ours, 0.5, {partner: 0.5}, [partner], name="unchecked") == 1
    bf.set_skip_negotiate_stage(False)


@on_ranks(3, "2+1")
def test_disagreements_name_both_sides_and_leave_the_job_usable():
    rank = bf.rank()
    bf.set_topology(bf.FullyConnectedGraph(3))
    for count in (3, 200_000):
        with pytest.raises(bf.MismatchError, match=rf'"x": shape is .* on rank {rank} but'):
            bf.neighbor_allreduce(torch.ones(count + (rank == 2)), name="x")
    with pytest.raises(ValueError, match="rank 0 sends to rank 1, which does not expect it"):
        bf.neighbor_allreduce(torch.ones(1), 1.0, {}, [1] if rank == 0 else [])
    with pytest.raises(ValueError, match="rank 2 expects rank 0, which does not send to it"):
        bf.neighbor_allgather(torch.ones(1), src_ranks=[0] if rank == 2 else [], dst_ranks=[])
    with pytest.raises(bf.MismatchError, match=r"edge 0→0 .* on rank \d but not on rank \d"):
        bf.set_topology(bf.RingGraph(3, 1 if rank == 2 else 0))
    with pytest.raises(bf.MismatchError, match="is_weighted is set on rank 1 but not on rank 0"):
        bf.set_topology(bf.RingGraph(3), rank == 1)
    bf.set_machine_topology(bf.FullyConnectedGraph(bf.machine_size()))
    with pytest.raises(bf.MismatchError, match="dtype is float"):
        bf.hierarchical_neighbor_allreduce(torch.ones(10**5, dtype=FLOATS[2 + (rank == 1)]))
    assert bf.neighbor_allreduce(torch.tensor(3.0 * rank)) == 3


@on_ranks(2)
def test_bad_arguments_are_refused_before_anything_is_sent():
    bf.init()
    x, peer = torch.ones(2), 1 - bf.rank()
    for arguments, problem in [
        ({"self_weight": 0.5}, "together, or neither"),
        ({"dst_weights": [peer]}, "together, or neither"),
        ({"self_weight": 1, "src_weights": {}}, "must be a finite float"),
        ({"self_weight": 0.5, "src_weights": [peer]}, "must be a dict"),
        ({"self_weight": 0.5, "src_weights": {bf.rank(): 0.5}}, "not an in-neighbour"),
        ({"self_weight": 0.5, "src_weights": {peer: float("nan")}}, "not a finite number"),
        ({"self_weight": 0.5, "src_weights": {}, "dst_weights": [peer, peer]}, "twice"),
        ({"self_weight": 0.5, "src_weights": {2: 1.0}, "dst_weights": []}, "not a rank"),
        ({"src_weights": {}, "neighbor_weights": {}}, "older name"),
    ]:
        with pytest.raises(ValueError, match=problem):
            bf.neighbor_allreduce(x, **arguments)
    with pytest.raises(ValueError, match="needs floating-point numbers, not int64"):
        bf.neighbor_allreduce(x.long())
    with pytest.raises(ValueError, match="together"):
        bf.pair_gossip(x, peer, self_weight=0.5)
    with pytest.raises(ValueError, match="together"):
        bf.neighbor_allgather(x, src_ranks=[peer])
    for graph in (nx.path_graph(2), bf.RingGraph(3), "ring"):
        with pytest.raises(TypeError, match="topology must"):
            bf.set_topology(graph)
    bf.suspend()
    with pytest.raises(ValueError, match="suspended"):
        bf.neighbor_allreduce(x)
    bf.resume()
    if bf.rank() == 0:
        handle = bf.neighbor_allreduce_nonblocking(x, name="x")
        assert not bf.poll(handle)
        with pytest.raises(ValueError, match="still in flight"):
            bf.neighbor_allreduce(x, name="x")
    bf.barrier()
    assert (bf.neighbor_allreduce(x, name="x") if bf.rank() else bf.wait(handle)).tolist() == [1, 1]


@on_ranks(2, "1+1")
def test_requests_go_on_in_the_background_and_from_threads():
    bf.init()
    large = torch.full((12_000_000,), float(bf.rank()))
    if bf.rank() == 0:  # It is in a barrier while the other needs it for 48 MB.
        handle = bf.neighbor_allreduce_nonblocking(large)
        bf.barrier()
        result = bf.wait(handle)
    else:
        result = bf.neighbor_allreduce(large)
        bf.barrier()
    assert (result == 0.5).all()
    results = {}

    def average(name):
        results[name] = [bf.neighbor_allreduce(large[: 999 * n], name=name) for n in range(1, 60)]

    threads = [threading.Thread(target=average, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((each == 0.5).all() for name in "abc" for each in results[name])


def test_env_sets_and_restores(monkeypatch):
    monkeypatch.setenv("KEPT", "old")
    with env(KEPT="new", ADDED="1", SKIPPED=None):
        assert [os.environ.get(n) for n in ("KEPT", "ADDED", "SKIPPED")] == ["new", "1", None]
    assert [os.environ.get(n) for n in ("KEPT", "ADDED")] == ["old", None]
