"""Rows on their way to a table."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shoal._collectives import handles, session
from shoal._collectives.team import Team
from shoal._tables import servers
from shoal._tables.servers import Array, Batch
from shoal.runtime.protocol.tables import Method, Rule, Spec


class Rows(NamedTuple):
    """A row for each of the batch's distinct ids."""

    batch: Batch
    values: Array


class Push(NamedTuple):
    spec: Spec
    rows: Rows
    rule: Rule
    # Turns an update into several, each for some of the values.
    split: Callable[[Rows, Rule], list[tuple[Rows, Rule]]] = lambda rows, rule: [(rows, rule)]


def merge(spec: Spec, parts: Sequence[Rows]) -> Rows:
    """Adds up the rows of each id."""
    if len(parts) == 1:
        return parts[0]
    if spec.is_dense and parts:
        return Rows(parts[0].batch, sum((each.values for each in parts[1:]), parts[0].values))
    ids = np.concatenate([np.empty(0, np.int64), *(each.batch.ids for each in parts)])
    values = np.concatenate(
        [np.empty((0, spec.width), spec.dtype), *(each.values for each in parts)]
    )
    return summed(servers.current().sort(spec, ids), values)


def summed(batch: Batch, values: Array) -> Rows:
    """From a row for each of the ids that the batch was made of."""
    rows = torch.from_numpy(values)
    total = rows.new_zeros(len(batch.ids), rows.shape[1])
    return Rows(batch, total.index_add_(0, torch.from_numpy(batch.places), rows).numpy())


def push_mean(team: Team, pushes: Sequence[Push]) -> None:
    """Updates each table once, by the members' mean gradient or the sum of their changes.

    A shard's rows meet at a member on its node, if there is one, so they cross the network once.
    """
    tables, node_of = servers.current(), session.nodes().node_of
    first_on = {node_of(rank): index for index, rank in reversed(list(enumerate(team.ranks)))}
    collectors = [first_on.get(node, node % len(team.ranks)) for node in tables.nodes]
    started = []
    for spec, rows, *_ in pushes:
        records = np.empty(len(rows.values), _record(spec))
        records["id"], records["row"] = rows.batch.ids, rows.values
        destinations = np.repeat(collectors, rows.batch.counts)
        ordered = records[np.argsort(destinations, kind="stable")].view(np.uint8)
        counts = (np.bincount(destinations, minlength=len(team.ranks)) * records.itemsize).tolist()
        started.append(team.alltoall(torch.from_numpy(ordered), counts, spec.name, blocking=False))
    updates = []
    for (spec, _, rule, split), (data, _) in zip(
        pushes, handles.wait_for_all(started), strict=True
    ):
        records = data.numpy().view(_record(spec))
        total = summed(tables.sort(spec, records["id"].copy()), records["row"].copy())
        divisor = 1 if rule.method == Method.ADD else len(team.ranks)
        for part, own_rule in split(Rows(total.batch, total.values / divisor), rule):
            updates.append(tables.start("update", spec, *part, own_rule))
    handles.wait_for_all(updates)
    team.barrier()


def _record(spec: Spec) -> np.dtype[np.void]:
    return np.dtype([("id", np.int64), ("row", spec.dtype, (spec.width,))])
