"""Adasum, which adds orthogonal tensors and averages parallel ones."""

from collections.abc import Sequence
from typing import Any

from shoal._collectives import p2p
from shoal._collectives.framework import dtype_name
from shoal._collectives.ops import Reducing, Sum
from shoal._collectives.p2p import Message, Operand, Round
from shoal._collectives.team import team_of
from shoal.runtime import _core
from shoal.runtime.base.errors import UnsupportedOpError


def start(
    tensor: Any,
    ranks: Sequence[int],
    how: Reducing,
    name: str | None,
    in_place: bool,
    blocking: bool,
) -> Any:
    """Every rank gathers all the tensors, and so merges them to the same bits."""
    operand = Operand(tensor)
    data, dtype, dot = operand.data, dtype_name(operand.data), operand.framework.dot
    if "float" not in dtype:
        raise UnsupportedOpError(f"Adasum needs floating-point numbers, not {dtype}")
    output, write = operand.output(in_place), operand.finisher(in_place)

    def merge(gathered: _core.Gathered) -> Any:
        concatenated = operand.flat(operand.framework.wrap(gathered, data))
        parts = list(concatenated.reshape(len(ranks), len(concatenated) // len(ranks)))
        while len(parts) > 1:
            for a, b in zip(parts[::2], parts[1::2], strict=False):
                overlap = dot(a, b)
                weights = [1 - overlap / (2 * norm) if (norm := dot(x, x)) else 1 for x in (a, b)]
                _core.mix(dtype, [a, b], weights, [a])
            parts = parts[::2]
        _core.mix(dtype, parts, [how.prescale * how.postscale], [output])
        return write(output) if write else output

    everyone = dict.fromkeys(ranks, 1.0)
    rounds = [Round([Message(data, everyone)], everyone)]
    channel, edges, summing = f"adasum {list(ranks)}", team_of(ranks).edges, how._replace(op=Sum)
    return p2p.submit(
        _core.Kind.ALLREDUCE, operand, rounds, channel, name, merge, blocking, edges, summing
    )
