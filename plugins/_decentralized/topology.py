"""The graphs that say who averages with whom, as one rank has installed them."""

import functools
import hashlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal._collectives import session
from shoal._collectives.objects import allgather_object
from shoal._decentralized import graphs
from shoal._decentralized.graphs import Graph
from shoal.runtime.base.errors import MismatchError

Recipe = Callable[[int], Graph]


class Topology:
    """A graph as one of its nodes sees it. `recipe` makes its like for another size."""

    def __init__(self, graph: Graph, node: int, is_weighted: bool, recipe: Recipe | None) -> None:
        self.graph = graph
        self.is_weighted = is_weighted
        self.recipe = recipe or graphs.recipe_of(graph)
        self.edges = graphs.weighted_edges(graph)
        self.self_weight, self.sources = graphs.GetRecvWeights(graph, node)
        self.destinations = dict.fromkeys(graphs.GetSendWeights(graph, node)[1], 1.0)
        if not is_weighted:
            self.self_weight = 1 / (len(self.sources) + 1)
            self.sources = dict.fromkeys(self.sources, self.self_weight)
        self.sources_and_self = {node: self.self_weight, **self.sources}
        self.destinations_and_self = {node: 1.0, **self.destinations}

    def digest(self) -> bytes:
        return hashlib.sha256(repr((self.edges, self.is_weighted)).encode()).digest()


# None stands for the default, which is built only if it is used: that imports networkx.
_ranks: Topology | None = None
_machines: Topology | None = None
_default_is_weighted = False
_skips_checks = False
# Whether a window exists, which fixes the graph.
is_fixed: Callable[[], bool] = bool


def of_ranks() -> Topology:
    global _ranks
    if _ranks is None:
        graph = graphs.ExponentialGraph(session.size())
        _ranks = Topology(graph, session.rank(), _default_is_weighted, None)
    return _ranks


def of_machines() -> Topology:
    session.rank()  # Raises before init().
    if _machines is None:
        raise RuntimeError("there is no machine topology; call set_machine_topology() first")
    return _machines


def reset(recipe: Recipe | None, is_weighted: bool) -> None:
    global _ranks, _default_is_weighted
    if recipe is not None:
        _install(recipe(session.size()), is_weighted, recipe)
    elif not is_fixed():
        _ranks, _default_is_weighted = None, bool(is_weighted)


def set_topology(topology: "Graph | None" = None, is_weighted: bool = False) -> bool:
    """Installs a graph on all ranks, by default the exponential one. Every rank must call it.

    Returns False, and changes nothing, if a window exists and the graph differs. Ranks that give
    different graphs all get MismatchError.
    """
    graph = graphs.ExponentialGraph(session.size()) if topology is None else topology
    return _install(graph, is_weighted, None)


def set_machine_topology(topology: Graph, is_weighted: bool = False) -> bool:
    """As `set_topology`, for `hierarchical_neighbor_allreduce`. Its nodes are the machines."""
    global _machines
    if topology is None:
        raise ValueError("there is no default machine topology; give a graph")
    _require_graph(topology, session.machine_size(), "machine")
    _machines = _agreed(Topology(topology, session.machine_rank(), bool(is_weighted), None))
    return True


def load_topology() -> "Graph | None":
    return of_ranks().graph if session.is_initialized() else None


def load_machine_topology() -> "Graph | None":
    return _machines.graph if _machines else None


def is_topo_weighted() -> bool:
    return session.is_initialized() and of_ranks().is_weighted


def is_machine_topo_weighted() -> bool:
    return _machines is not None and _machines.is_weighted


def in_neighbor_ranks() -> list[int]:
    """The ranks that send to this one, ascending."""
    return list(of_ranks().sources) if session.is_initialized() else []


def out_neighbor_ranks() -> list[int]:
    """The ranks that this one sends to, ascending."""
    return list(of_ranks().destinations) if session.is_initialized() else []


def in_neighbor_machine_ranks() -> list[int]:
    return list(_machines.sources) if _machines else []


def out_neighbor_machine_ranks() -> list[int]:
    return list(_machines.destinations) if _machines else []


def set_skip_negotiate_stage(value: bool) -> None:
    """True turns `enable_topo_check` off everywhere. Nothing else here negotiates."""
    global _skips_checks
    _skips_checks = bool(value)


def get_skip_negotiate_stage() -> bool:
    return _skips_checks


class Installed(NamedTuple):
    ranks: Topology | None
    machines: Topology | None

    def fits(self) -> tuple[bool, bool]:
        """Whether each can serve at the job's present size."""
        return _fits(self.ranks, session.size()), _fits(self.machines, session.machine_size())

    def rebuild(self, fits: tuple[bool, bool]) -> None:
        """Call this on every rank of a new generation, with what holds on all of them."""
        global _ranks, _machines
        _ranks = self.ranks and _resized(self.ranks, session.size(), session.rank(), fits[0])
        place = session.machine_size(), session.machine_rank()
        _machines = self.machines and _resized(self.machines, *place, fits[1])


def installed() -> Installed:
    return Installed(_ranks, _machines)


def _fits(topology: Topology | None, size: int) -> bool:
    return topology is None or topology.recipe is not None or len(topology.graph) == size


def _resized(old: Topology, size: int, node: int, fits: bool) -> Topology:
    if not fits:
        warnings.warn(
            f"the topology was not built for {size} nodes, so the default takes its place; "
            "to keep its shape in a job that resizes, pass a function to init()",
            stacklevel=2,
        )
    recipe = old.recipe if fits else graphs.ExponentialGraph
    graph = recipe(size) if recipe else old.graph
    _require_graph(graph, size, "rank")
    return Topology(graph, node, old.is_weighted, recipe)


def _install(graph: Graph, is_weighted: bool, recipe: Recipe | None) -> bool:
    global _ranks
    _require_graph(graph, session.size(), "rank")
    topology = _agreed(Topology(graph, session.rank(), bool(is_weighted), recipe))
    if is_fixed() and topology.edges != of_ranks().edges:
        return False
    _ranks = topology
    return True


def _require_graph(graph: Any, size: int, member: str) -> None:
    import networkx

    if not isinstance(graph, networkx.DiGraph):
        raise TypeError(f"a topology must be a networkx.DiGraph, not {type(graph).__name__}")
    if set(graph) != set(range(size)):
        raise TypeError(f"the topology must have a node for each {member}, from 0 to {size - 1}")


def _agreed(topology: Topology) -> Topology:
    if session.is_late():  # The others installed theirs long ago.
        return topology
    gather = functools.partial(allgather_object, name="topology")
    digests = gather(topology.digest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return topology
    is_shown = session.rank() in (0, other)
    shown = gather((topology.edges, topology.is_weighted) if is_shown else ([], False))
    (first, is_weighted), (second, _) = shown[0], shown[other]
    if differences := sorted(set(first) ^ set(second)):
        source, destination, weight = differences[0]
        has, lacks = (0, other) if differences[0] in first else (other, 0)
        problem = f"an edge {source}→{destination} of weight {weight:g} is on rank {has}"
    else:
        has, lacks = (0, other) if is_weighted else (other, 0)
        problem = f"is_weighted is set on rank {has}"
    raise MismatchError(f"ranks disagree about the topology: {problem} but not on rank {lacks}")


def _clear() -> None:
    global _ranks, _machines
    _ranks = _machines = None


session.after_shutdown.append(_clear)
