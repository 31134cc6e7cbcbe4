"""Topologies as dense matrices, which say what every rank should get."""

import networkx as nx
import numpy as np
import torch

import shoal.torch as bf
from support.tensors import random_tensor


def random_graph(seed, size=None):
    """Directed and weighted, with its edges added in no order, and some nodes without a loop."""
    size, generator = size or bf.size(), np.random.default_rng(seed)
    graph = nx.DiGraph()
    graph.add_nodes_from(generator.permutation(size).tolist())
    for edge in generator.permutation(size * size)[: 1 + size * size * 3 // 5].tolist():
        graph.add_edge(*divmod(edge, size), weight=generator.uniform(0.1, 1))
    return graph


def mixing_matrix(graph, is_weighted=False):
    """Entry [a, b] is the weight that b gives a."""
    matrix = nx.to_numpy_array(graph, nodelist=range(len(graph)))
    if is_weighted:
        return matrix
    links = (matrix != 0) | np.eye(len(graph), dtype=bool)
    return links / links.sum(axis=0)


def everyones(shape, seed=0):
    return random_tensor(seed, (bf.size(), *shape), torch.float64)


def mixed(matrix, inputs, node=None):
    column = torch.as_tensor(matrix[:, bf.rank() if node is None else node])
    return torch.tensordot(column, inputs, dims=1)
