"""Graphs and schedules, against known answers."""

import itertools
import math

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.common import topology_util as tu

BUILDERS = [
    tu.ExponentialGraph,
    tu.ExponentialTwoGraph,
    tu.SymmetricExponentialGraph,
    tu.RingGraph,
    tu.FullyConnectedGraph,
    tu.StarGraph,
    tu.MeshGrid2DGraph,
]


@pytest.mark.parametrize("build", BUILDERS)
def test_every_graph_is_connected_and_doubly_stochastic_with_loops(build):
    for size in range(1, 20):
        graph = build(size)
        matrix = nx.to_numpy_array(graph)
        assert list(graph) == list(range(size))
        assert nx.is_strongly_connected(graph)
        assert (np.diag(matrix) > 0).all()
        assert np.count_nonzero(matrix) == graph.number_of_edges()
        np.testing.assert_allclose([matrix.sum(0), matrix.sum(1)], 1)


@pytest.mark.parametrize(
    ("graph", "offsets"),
    [
        (tu.ExponentialGraph(8), [1, 2, 4]),
        (tu.ExponentialGraph(244, base=3), [1, 3, 9, 27, 81, 243]),
        (tu.SymmetricExponentialGraph(12), [1, 4, 8, 11]),
        (tu.SymmetricExponentialGraph(6), [1, 5]),
        (tu.RingGraph(5), [1, 4]),
        (tu.RingGraph(5, 1), [4]),
        (tu.RingGraph(5, 2), [1]),
        (tu.RingGraph(2), [1]),
    ],
)
def test_offsets(graph, offsets):
    weight = 1 / (1 + len(offsets))
    assert tu.GetSendWeights(graph, 0) == (weight, dict.fromkeys(offsets, weight))
    assert list(tu.GetRecvWeights(graph, 0)[1]) == sorted(len(graph) - each for each in offsets)
    assert tu.IsRegularGraph(graph)


def test_the_star_and_the_grid():
    assert tu.GetRecvWeights(tu.StarGraph(4, center_rank=2), 0) == (0.75, {2: 0.25})
    assert tu.GetRecvWeights(tu.MeshGrid2DGraph(6), 1) == (0.25, {0: 0.25, 2: 0.25, 4: 0.25})
    assert tu.GetRecvWeights(tu.MeshGrid2DGraph(6), 0)[1] == {1: 1 / 4, 3: 1 / 3}
    assert list(tu.GetRecvWeights(tu.MeshGrid2DGraph(6, (3, 2)), 0)[1]) == [1, 2]
    assert not tu.IsRegularGraph(tu.StarGraph(4))


def test_equivalence_ignores_the_order_of_building():
    forward, backward = nx.DiGraph([(0, 1), (1, 2)]), nx.DiGraph([(1, 2), (0, 1)])
    backward[0][1]["weight"] = 1
    assert tu.IsTopologyEquivalent(forward, backward)
    assert tu.GetRecvWeights(forward, 1) == (0.0, {0: 1.0})
    backward[0][1]["weight"] = 0.5
    assert not tu.IsTopologyEquivalent(forward, backward)
    assert not tu.IsTopologyEquivalent(None, None)


@pytest.mark.parametrize("size", range(2, 35, 2))
def test_the_exponential_graphs_spectral_gap(size):
    magnitudes = np.sort(abs(np.linalg.eigvals(nx.to_numpy_array(tu.ExponentialGraph(size)))))
    assert 1 - magnitudes[-2] == pytest.approx(2 / (1 + math.ceil(math.log2(size))))


@pytest.mark.parametrize("steps", range(1, 7))
def test_one_peer_gossip_reaches_the_exact_mean_in_log_n_steps(steps):
    size = 2**steps
    graph, values = tu.ExponentialGraph(size), [float(rank**2) for rank in range(size)]
    mean = sum(values) / size
    schedules = [tu.GetDynamicOnePeerSendRecvRanks(graph, rank) for rank in range(size)]
    for _ in range(steps):
        assert set(values) != {mean}
        values = [
            (x + values[next(each)[1][0]]) / 2 for x, each in zip(values, schedules, strict=True)
        ]
    assert set(values) == {mean}


def destinations(schedule_of, size, steps):
    """Each step's send lists, once it is checked that the receive lists are their inverse."""
    found = []
    for step in itertools.islice(zip(*map(schedule_of, range(size)), strict=True), steps):
        sends, receives = zip(*step, strict=True)
        assert list(receives) == [[a for a in range(size) if b in sends[a]] for b in range(size)]
        found.append(sends)
    return found


@pytest.mark.parametrize(
    ("schedule_of", "expected"),
    [
        (
            lambda rank: tu.GetDynamicSendRecvRanks(tu.ExponentialGraph(8), rank),
            "12345670 23456701 45670123 12345670",
        ),
        (
            lambda rank: tu.GetInnerOuterRingDynamicSendRecvRanks(8, 4, rank),
            "42310675 25306174 13605724 12075643",
        ),
        (
            lambda rank: tu.GetInnerOuterExpo2DynamicSendRecvRanks(8, 4, rank),
            "42310675 35027146 13605724 20176453",
        ),
        (
            lambda m: tu.GetExp2DynamicSendRecvMachineRanks(8, 2, 2 * m + 1, 1),
            "1230 2301 1230 2301",
        ),
    ],
)
def test_schedules(schedule_of, expected):
    found = destinations(schedule_of, expected.index(" "), steps=4)
    assert " ".join("".join(str(peer) for (peer,) in sends) for sends in found) == expected


@given(st.integers(1, 7), st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_one_peer_schedules_agree_on_any_graph_and_use_every_edge(size, edges):
    graph = nx.empty_graph(size, nx.DiGraph)
    graph.add_edges_from(edge for edge in edges if max(edge) < size)
    found = destinations(lambda rank: tu.GetDynamicOnePeerSendRecvRanks(graph, rank), size, size)
    used = {(rank, peer) for sends in found for rank, peers in enumerate(sends) for peer in peers}
    assert used == {(a, b) for a, b in graph.edges if a != b}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        *((lambda build=build: build(0), "size must be at least 1") for build in BUILDERS),
        (lambda: tu.ExponentialGraph(4, base=1), "base must be"),
        (lambda: tu.RingGraph(4, 3), "connect_style must be"),
        (lambda: tu.StarGraph(4, 4), "center_rank must be"),
        (lambda: tu.MeshGrid2DGraph(6, (2, 2)), "not 6 cells"),
        (lambda: next(tu.GetExp2DynamicSendRecvMachineRanks(4, 4, 0, 0)), "two machines"),
        (lambda: next(tu.GetExp2DynamicSendRecvMachineRanks(4, 2, 0, 1)), "local_rank must be"),
        (lambda: next(tu.GetInnerOuterExpo2DynamicSendRecvRanks(4, 4, 0)), "two machines"),
        (lambda: next(tu.GetInnerOuterRingDynamicSendRecvRanks(4, 2, 0)), "three ranks"),
        (lambda: next(tu.GetInnerOuterRingDynamicSendRecvRanks(7, 3, 0)), "must divide"),
    ],
)
def test_bad_arguments(mistake, message):
    with pytest.raises(AssertionError, match=message):
        mistake()
