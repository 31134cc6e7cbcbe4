"""Static topologies. An edge a→b means that a sends to b, and its weight is what b applies."""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, ParamSpec, TypeAlias, cast

if TYPE_CHECKING:
    import networkx

# networkx is imported only when a graph is built, since it takes longer than all of Shoal.
Graph: TypeAlias = "networkx.DiGraph[int]"
P = ParamSpec("P")


def require(condition: object, message: str) -> None:
    """BlueFog's scripts expect this type, and `assert` would vanish under -O."""
    if not condition:
        raise AssertionError(message)


def _resizable(build: Callable[P, Graph]) -> Callable[P, Graph]:
    """Notes how each graph was made, so that an elastic job can make it for another size."""

    @functools.wraps(build)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Graph:
        graph = build(*args, **kwargs)
        options = inspect.signature(build).bind(*args, **kwargs).arguments
        graph.graph["shoal"] = build.__name__, {k: v for k, v in options.items() if k != "size"}
        return graph

    return wrapper


def recipe_of(graph: Graph) -> Callable[[int], Graph] | None:
    """None unless one of the functions here made the graph, and it has not been changed since."""
    name, options = graph.graph.get("shoal", ("", {}))

    def build(size: int) -> Graph:
        try:
            return cast(Graph, globals()[name](size, **options))
        except AssertionError:  # A grid's shape or a star's centre does not fit this size.
            return cast(Graph, globals()[name](size))

    return build if name and IsTopologyEquivalent(graph, build(len(graph))) else None


@_resizable
def ExponentialGraph(size: int, base: int = 2) -> Graph:
    """Each rank sends to those that are a power of `base` ahead of it."""
    return _circulant(size, _powers_below(size, base))


def ExponentialTwoGraph(size: int) -> Graph:
    return ExponentialGraph(size, 2)


@_resizable
def SymmetricExponentialGraph(size: int, base: int = 4) -> Graph:
    """Each rank sends to those whose distance around the ring is a power of `base`."""
    distances = [power for power in _powers_below(size, base) if 2 * power <= size]
    return _circulant(size, [*distances, *(-distance for distance in distances)])


@_resizable
def RingGraph(size: int, connect_style: int = 0) -> Graph:
    """Style 0 sends both ways, 1 to the rank before, and 2 to the rank after."""
    require(connect_style in (0, 1, 2), f"connect_style must be 0, 1 or 2, not {connect_style!r}")
    return _circulant(size, [(1, -1), (-1,), (1,)][connect_style])


@_resizable
def FullyConnectedGraph(size: int) -> Graph:
    return _circulant(size, range(_checked(size)))


@_resizable
def StarGraph(size: int, center_rank: int = 0) -> Graph:
    require(center_rank in range(_checked(size)), f"center_rank must be from 0 to {size - 1}")
    leaves = [rank for rank in range(size) if rank != center_rank]
    return _symmetric(size, {(center_rank, leaf): 1 / size for leaf in leaves})


@_resizable
def MeshGrid2DGraph(size: int, shape: tuple[int, int] | None = None) -> Graph:
    """A row-major grid that does not wrap around, with Metropolis weights."""
    if shape is None:
        rows = max(each for each in range(1, math.isqrt(_checked(size)) + 1) if size % each == 0)
        shape = (rows, size // rows)
    rows, columns = shape
    require(rows > 0 and rows * columns == _checked(size), f"a {shape} grid has not {size} cells")
    pairs = [(cell, cell + 1) for cell in range(size) if (cell + 1) % columns]
    pairs += [(cell, cell + columns) for cell in range(size - columns)]
    degrees = Counter(cell for pair in pairs for cell in pair)
    return _symmetric(size, {(a, b): 1 / (1 + max(degrees[a], degrees[b])) for a, b in pairs})


def GetRecvWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """The rank's own weight, and those that it gives its in-neighbours."""
    weights = {
        int(peer): float(weight) for peer, _, weight in topo.in_edges(rank, "weight", default=1.0)
    }
    return weights.pop(rank, 0.0), dict(sorted(weights.items()))


def GetSendWeights(topo: Graph, rank: int) -> tuple[float, dict[int, float]]:
    """The rank's own weight, and those that its out-neighbours give it."""
    weights = {
        int(peer): float(weight) for _, peer, weight in topo.out_edges(rank, "weight", default=1.0)
    }
    return weights.pop(rank, 0.0), dict(sorted(weights.items()))


def IsTopologyEquivalent(topo1: "Graph | None", topo2: "Graph | None") -> bool:
    if topo1 is None or topo2 is None:
        return False
    return len(topo1) == len(topo2) and weighted_edges(topo1) == weighted_edges(topo2)


def IsRegularGraph(topo: Graph) -> bool:
    return len({topo.in_degree(node) + topo.out_degree(node) for node in topo}) <= 1


def weighted_edges(topo: Graph) -> list[tuple[int, int, float]]:
    """The same for equivalent graphs, in whatever order they were built."""
    return sorted((int(a), int(b), float(w)) for a, b, w in topo.edges(data="weight", default=1.0))


def _checked(size: int) -> int:
    require(hasattr(size, "__index__") and size >= 1, f"size must be at least 1, not {size!r}")
    return size


def _powers_below(size: int, base: int) -> list[int]:
    require(isinstance(base, int) and base > 1, f"base must be an integer above 1, not {base!r}")
    return [base**each for each in range(int(_checked(size)).bit_length()) if base**each < size]


def _circulant(size: int, offsets: Iterable[int]) -> Graph:
    steps = sorted({0, *(offset % _checked(size) for offset in offsets)})
    ranks = range(_checked(size))
    return _graph(size, [(a, (a + step) % size, 1 / len(steps)) for a in ranks for step in steps])


def _symmetric(size: int, weights: dict[tuple[int, int], float]) -> Graph:
    """Adds each edge both ways, and the loops that bring each rank's weights to 1."""
    given: list[list[float]] = [[] for _ in range(size)]
    edges = []
    for (first, second), weight in weights.items():
        edges += [(first, second, weight), (second, first, weight)]
        given[first].append(weight)
        given[second].append(weight)
    return _graph(size, edges + [(rank, rank, 1 - math.fsum(given[rank])) for rank in range(size)])


def _graph(size: int, edges: list[tuple[int, int, float]]) -> Graph:
    import networkx

    graph: Graph = networkx.DiGraph()
    graph.add_nodes_from(range(size))
    graph.add_weighted_edges_from(sorted(edges))
    return graph
