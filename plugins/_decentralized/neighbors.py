"""Operations between neighbours. Only the ranks that exchange data wait for each other.

Each `_nonblocking` form returns a handle for `synchronize`, and the tensor must not be changed or
resized until then.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from shoal._collectives import p2p, session
from shoal._collectives.framework import T
from shoal._collectives.p2p import MIX, Message, Operand, Round
from shoal._decentralized import mixing, topology
from shoal._decentralized.mixing import plan_mixing
from shoal._decentralized.weights import Peers, either, read_weight, read_weights
from shoal.runtime._core import Kind

_Sources = Mapping[int, float] | None


def neighbor_allreduce(
    tensor: T,
    self_weight: float | None = None,
    src_weights: _Sources = None,
    dst_weights: Peers | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    *,
    neighbor_weights: _Sources = None,
    send_neighbors: Peers | None = None,
) -> T:
    """Returns self_weight * tensor + the sum of src_weight * dst_weight * each source's tensor.

    With no weights, it averages over the topology. With the first two, the topology says who sends.
    With all three, any ranks may, and `enable_topo_check` first verifies across the job that they
    agree. The last two arguments are older names for `src_weights` and `dst_weights`.
    """
    src, dst = _current(src_weights, dst_weights, neighbor_weights, send_neighbors)
    result: T = plan_mixing(self_weight, src, dst, enable_topo_check).start(tensor, name, True)
    return result


def neighbor_allreduce_nonblocking(
    tensor: Any,
    self_weight: float | None = None,
    src_weights: _Sources = None,
    dst_weights: Peers | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
    *,
    neighbor_weights: _Sources = None,
    send_neighbors: Peers | None = None,
) -> int:
    src, dst = _current(src_weights, dst_weights, neighbor_weights, send_neighbors)
    return int(plan_mixing(self_weight, src, dst, enable_topo_check).start(tensor, name, False))


def hierarchical_neighbor_allreduce(
    tensor: T,
    self_weight: float | None = None,
    src_machine_weights: _Sources = None,
    dst_machine_weights: Peers | None = None,
    enable_topo_check: bool = False,
    name: str | None = None,
    *,
    neighbor_machine_weights: _Sources = None,
    send_neighbor_machines: Peers | None = None,
) -> T:
    """Takes each machine's mean, and then is `neighbor_allreduce` between the machines.

    Give all three weights, or none. A machine's ranks must give the same, and get the same bits.
    """
    src, dst = _current(
        src_machine_weights, dst_machine_weights, neighbor_machine_weights, send_neighbor_machines
    )
    result: T = plan_mixing(self_weight, src, dst, enable_topo_check, True).start(
        tensor, name, True
    )
    return result


def hierarchical_neighbor_allreduce_nonblocking(
    tensor: Any,
    self_weight: float | None = None,
    src_machine_weights: _Sources = None,
    dst_machine_weights: Peers | None = None,
    enable_topo_check: bool = False,
    name: str | None = None,
    *,
    neighbor_machine_weights: _Sources = None,
    send_neighbor_machines: Peers | None = None,
) -> int:
    src, dst = _current(
        src_machine_weights, dst_machine_weights, neighbor_machine_weights, send_neighbor_machines
    )
    plan = plan_mixing(self_weight, src, dst, enable_topo_check, True)
    return int(plan.start(tensor, name, False))


def neighbor_allgather(
    tensor: T,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
) -> T:
    """Concatenates the sources' tensors along dimension 0, in which they may differ.

    The sources are the in-neighbours, ascending, or else `src_ranks` in their order.
    """
    result: T = _gather(tensor, src_ranks, dst_ranks, enable_topo_check, name, True)
    return result


def neighbor_allgather_nonblocking(
    tensor: Any,
    *,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    enable_topo_check: bool = True,
    name: str | None = None,
) -> int:
    return int(_gather(tensor, src_ranks, dst_ranks, enable_topo_check, name, False))


def pair_gossip(
    tensor: T,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
) -> T:
    """Returns self_weight * tensor + pair_weight * the partner's, by default their mean.

    The two ranks name each other, and no other takes part.
    """
    result: T = _gossip(tensor, target_rank, self_weight, pair_weight, name, True)
    return result


def pair_gossip_nonblocking(
    tensor: Any,
    target_rank: int,
    self_weight: float | None = None,
    pair_weight: float | None = None,
    name: str | None = None,
) -> int:
    return int(_gossip(tensor, target_rank, self_weight, pair_weight, name, False))


def _current(src: Any, dst: Any, old_src: Any, old_dst: Any) -> tuple[Any, Any]:
    return either(src, old_src, "the sources"), either(dst, old_dst, "the destinations")


def _gather(tensor: Any, src: Any, dst: Any, check: bool, name: str | None, blocking: bool) -> Any:
    if (src is None) != (dst is None):
        raise ValueError("give src_ranks and dst_ranks together, or neither")
    if src is None:
        sources, destinations = topology.of_ranks().sources, topology.of_ranks().destinations
    else:
        sources = read_weights(src, "src_ranks", range(session.size()), "a rank of this job")
        destinations = read_weights(dst, "dst_ranks", range(session.size()), "a rank of this job")
        mixing.require_both_ends(session.rank(), sources, destinations, "rank")
    operand = Operand(tensor, reducing=False)
    exchange = Round([Message(operand.data, destinations)], sources)
    is_checked = check and src is not None and not topology.get_skip_negotiate_stage()
    edges = mixing.edges_of(exchange) if is_checked else None
    kind, finish = Kind.NEIGHBOR_ALLGATHER, operand.from_rows
    return p2p.submit(kind, operand, [exchange], mixing.CHANNEL, name, finish, blocking, edges)


def _gossip(
    tensor: Any, target: int, own: Any, other: Any, name: str | None, blocking: bool
) -> Any:
    if (own is None) != (other is None):
        raise ValueError("give self_weight and pair_weight together, or neither")
    rank = session.rank()
    (partner,) = read_weights([target], "target_rank", range(session.size()), "a rank of this job")
    sources = {rank: 0.5 if own is None else read_weight(own, "self_weight")}
    weight = 0.5 if other is None else read_weight(other, "pair_weight")
    sources[partner] = sources.get(partner, 0.0) + weight
    operand = mixing.floating(tensor)
    message = Message(operand.data, dict.fromkeys(sources, 1.0))
    rounds = [Round([message], sources, MIX, operand.output(in_place=False))]
    finish = operand.finisher(in_place=False)
    return p2p.submit(Kind.PAIR_GOSSIP, operand, rounds, "pairs", name, finish, blocking)
