"""One rank's part in a weighted average with its neighbours."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shoal._collectives import p2p, session
from shoal._collectives.framework import dtype_name
from shoal._collectives.p2p import CONCATENATE, MIX, REDUCE, Message, Operand, Round
from shoal._decentralized import topology
from shoal._decentralized.weights import Weights, read_weights, require_pair
from shoal.runtime._core import Kind

CHANNEL = "neighbours"


class Mixing(NamedTuple):
    """The weights are by rank, or by machine. Each set has the own one first."""

    sources: Weights
    destinations: Weights
    is_hierarchical: bool = False
    is_checked: bool = False

    def start(self, tensor: Any, name: str | None, blocking: bool, in_place: bool = False) -> Any:
        operand = floating(tensor)
        output = operand.output(in_place)
        if self.is_hierarchical:
            kind, rounds = Kind.HIERARCHICAL_NEIGHBOR_ALLREDUCE, self._by_machine(operand, output)
        else:
            message = Message(operand.data, self.destinations)
            kind, rounds = Kind.NEIGHBOR_ALLREDUCE, [Round([message], self.sources, MIX, output)]
        edges = edges_of(rounds[-1]) if self.is_checked else None
        finish = operand.finisher(in_place)
        return p2p.submit(kind, operand, rounds, CHANNEL, name, finish, blocking, edges)

    def _by_machine(self, operand: Operand, output: Any) -> list[Round]:
        """Each machine's first rank takes its mean, and sends that to every rank that needs it."""
        machines = session.machines().nodes
        own = machines[session.machine_rank()]
        sources = {machines[each][0]: weight for each, weight in self.sources.items()}
        to_first = [Message(operand.data, {own[0]: 1.0})]
        if session.rank() != own[0]:
            return [Round(to_first, {}, CONCATENATE, bytearray()), Round([], sources, MIX, output)]
        recipients = {
            rank: weight for each, weight in self.destinations.items() for rank in machines[each]
        }
        return [
            Round(to_first, dict.fromkeys(own, 1.0), REDUCE, output),
            Round([Message(output, recipients)], sources, MIX, output),
        ]


def plan_mixing(
    self_weight: Any, src: Any, dst: Any, check: bool, is_hierarchical: bool = False
) -> Mixing:
    """From the arguments of `neighbor_allreduce`, or of its hierarchical form."""
    if self_weight is None and src is None and dst is None:
        static = topology.of_machines() if is_hierarchical else topology.of_ranks()
        return Mixing(static.sources_and_self, static.destinations_and_self, is_hierarchical)
    if is_hierarchical:
        own, size, member = session.machine_rank(), session.machine_size(), "machine"
    else:
        own, size, member = session.rank(), session.size(), "rank"
    suffix = "_machine_weights" if is_hierarchical else "_weights"
    require_pair(self_weight, src, "src" + suffix)
    if dst is None and is_hierarchical:
        raise ValueError("give dst_machine_weights too, or no weights at all")
    if dst is None:
        static = topology.of_ranks()
        given = read_weights(src, "src_weights", static.sources, "an in-neighbour")
        sources = {own: self_weight} | {peer: given.get(peer, 0.0) for peer in static.sources}
        return Mixing(sources, static.destinations_and_self)
    sources = read_weights(src, "src" + suffix, range(size), f"a {member} of this job")
    destinations = read_weights(dst, "dst" + suffix, range(size), f"a {member} of this job")
    require_both_ends(own, sources, destinations, member)
    self_weight += sources.pop(own, 0.0) * destinations.pop(own, 0.0)
    return Mixing(
        {own: self_weight, **dict(sorted(sources.items()))},
        {own: 1.0, **destinations},
        is_hierarchical,
        check and not topology.get_skip_negotiate_stage(),
    )


def require_both_ends(own: int, sources: Weights, destinations: Weights, member: str) -> None:
    if (own in sources) != (own in destinations):
        raise ValueError(f"{member} {own} is its own source or destination, but not both")


def floating(tensor: Any) -> Operand:
    operand = Operand(tensor)
    if not (dtype := dtype_name(operand.data)).startswith(("float", "bfloat", "complex")):
        raise ValueError(f"a weighted average needs floating-point numbers, not {dtype}")
    return operand


def edges_of(exchange: Round) -> Any:
    """What this rank claims to send and to expect, as in cpp/p2p/edges.h."""
    own = session.rank()
    sent: Iterable[int] = exchange.messages[0].recipients if exchange.messages else ()
    claims = [(own, peer, 1) for peer in sent] + [(peer, own, -1) for peer in exchange.sources]
    return np.array(claims, np.int32).reshape(-1, 3)
